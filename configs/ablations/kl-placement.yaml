# Where the KL penalty goes: nowhere, into the loss, or into the reward.
base: quickstart
overrides:
  # With these three, β has the same scale in each arm: it weighs a sample's summed penalty against its reward.
  algorithm.baseline: leave-one-out
  algorithm.scale: none
  algorithm.aggregation: constant
  algorithm.kl.beta: 0.04
arms:
  none: {algorithm.kl.term: none}
  k3-as-loss: {algorithm.kl.term: k3-as-loss}
  k1-in-reward: {algorithm.kl.term: k1-in-reward}
seeds: [0, 1, 2]
keep_checkpoints: false
