# What the warm-up adds to RL. The warm-up alone is the first arm's evaluation at step 0.
base: chains
overrides: {eval.drift: false}  # the arms have different references
arms:
  warm-up-and-rl: {}
  rl-alone: {supervised: null}
seeds: [0, 1, 2]
keep_checkpoints: false
