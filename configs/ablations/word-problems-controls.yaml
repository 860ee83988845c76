# Is it the answers that the word-problems recipe learns from? Give the problems as data.train=FILE.
base: word-problems
overrides:
  # These only leave out measurements of the KL, which would double the time.
  eval.drift: false
  algorithm.kl.measure: auto
  eval.every: 0
arms:
  true-reward: {}
controls: [random, format]
seeds: [0, 1]
keep_checkpoints: false
