# Is it the answers that the word-problems recipe learns from? Give the problems as data.train=FILE.
base: word-problems
overrides:
  eval.every: 0  # only before and after
  eval.drift: false  # evaluation is greedy, and a KL along greedy samples is not the policy's
arms:
  true-reward: {}
controls: [random, format]
seeds: [0, 1]
keep_checkpoints: false
