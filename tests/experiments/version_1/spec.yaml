base:
  model: {name: ./base}
  data: {train: train.jsonl, eval: eval.jsonl}
  rewards: [{function: "reward.py:digits"}]
  rollout: {engine: transformers, group_size: 4, max_new_tokens: 4}
  train: {steps: 2, prompts_per_step: 2, learning_rate: 0.01}
  eval: {every: 2, samples: 2}
arms:
  k3: {}
  k1: {algorithm.kl.term: k1-in-reward}
seeds: [0]
parallel: 1
keep_checkpoints: false
output_dir: out
