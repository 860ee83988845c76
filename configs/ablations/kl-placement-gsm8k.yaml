# kl-placement on GSM8K, sized for GPUs: 15 runs. It has not been run, and is not tuned.
base: gsm8k
overrides:
  algorithm.baseline: leave-one-out
  algorithm.scale: none
  algorithm.aggregation: constant
  # Sampled and not greedy, as the KL, the diversity and pass@k are those of the policy's own samples.
  eval.temperature: 1.0
  eval.samples: 4
  eval.max_prompts: 500
arms:
  none: {algorithm.kl.term: none, algorithm.kl.beta: 0}  # it sets β itself, so the grid passes it by
  k3-as-loss: {algorithm.kl.term: k3-as-loss}
  k1-in-reward: {algorithm.kl.term: k1-in-reward}
grid:
  algorithm.kl.beta: [0.001, 0.01]
seeds: [0, 1, 2]
