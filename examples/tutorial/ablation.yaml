# Does the KL term matter on the tutorial's task, and does the model learn more than the form of an answer?
base: config.yaml
arms:
  with-kl: {algorithm.kl.term: k3-as-loss}
  without-kl: {algorithm.kl.term: none}
controls: [format]
seeds: [0, 1, 2]
keep_checkpoints: false
