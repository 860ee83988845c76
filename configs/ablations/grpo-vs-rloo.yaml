# The two presets without a KL term. Each has its own, and β would not mean the same in them.
base: quickstart
overrides:
  algorithm.kl.term: none
arms:
  grpo: {algorithm.name: grpo}
  rloo: {algorithm.name: rloo}
seeds: [0, 1, 2]
keep_checkpoints: false
