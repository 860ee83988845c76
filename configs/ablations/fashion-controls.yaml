# Does the fashion recipe learn to look? Give the pictures as data.train=FILE and data.eval=FILE.
base: fashion
overrides:
  eval.drift: false  # evaluation is greedy, and a KL along greedy samples is not the policy's
arms:
  true-images: {}
controls: [shuffled-images, format]
seeds: [0, 1, 2]
keep_checkpoints: false
