model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
supervised:
  data: {path: arithmetic-chains, settings: {steps: [2], size: 64}}
  steps: 8
  batch_size: 8
  learning_rate: 1e-4
data:
  train: {path: arithmetic-chains, settings: {steps: [2, 3]}}
  eval: {path: arithmetic-chains, split: validation, settings: {steps: [2, 3], size: 100}}
rewards:
  - {name: math, require_finished: true}
rollout:
  group_size: 4
  max_new_tokens: 40
train:
  steps: 20
  prompts_per_step: 12
  learning_rate: 2e-5
  schedule: linear
eval:
  every: 10
  temperature: 0
