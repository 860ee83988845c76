# Trains a small chat model to pick the largest of three numbers. Paths are relative to this file.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: questions.jsonl
  eval_fraction: 0.2
  examples:
    - {prompt: "Which is the largest: 4, 9 or 2?", completion: "The largest is 9."}
    - {prompt: "Which is the largest: 8, 3 or 5?", completion: "The largest is 8."}
rewards:
  - {function: my_rewards.py:last_number, require_finished: true}
rollout:
  group_size: 8
  max_new_tokens: 12
train:
  steps: 20
  prompts_per_step: 8
  learning_rate: 1e-5
  schedule: linear
eval:
  every: 10
  samples: 4
