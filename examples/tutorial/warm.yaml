model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
supervised:
  data: worked.jsonl
  steps: 4
  batch_size: 8
data:
  train: questions.jsonl
  eval_fraction: 0.2
rewards:
  - {function: my_rewards.py:last_number, require_finished: true}
rollout:
  group_size: 8
  max_new_tokens: 12
train:
  steps: 12
  learning_rate: 1e-5
  schedule: linear
eval:
  every: 4
  samples: 4
checkpoint:
  keep_best: pass@1
