# Trains a small chat model to pick the largest of three numbers. Paths are relative to this file.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: questions.jsonl
  eval_fraction: 0.2
rewards:
  - {function: my_rewards.py:last_number, require_finished: true}
rollout:
  group_size: 8
  max_new_tokens: 24
train:
  steps: 20
  prompts_per_step: 8
  learning_rate: 1e-5
  schedule: linear
eval:
  every: 10
  samples: 4
