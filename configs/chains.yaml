# A warm-up teaches a small model to write sums of two steps line by line, and RL then takes it on to three.
# It runs on 2 CPU cores. docs/recipes.md says what is learned. To tune it, set data.eval_split=validation.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
supervised:
  data: {path: arithmetic-chains, settings: {steps: [2], largest: 9, size: 96}}
  steps: 12
  batch_size: 8
  learning_rate: 5e-5
  schedule: linear
data:
  train: {path: arithmetic-chains, settings: {steps: [2, 3, 3], largest: 9}}
  eval: {path: arithmetic-chains, settings: {steps: [2, 3], largest: 9, size: 200}}
rewards:
  - {name: math, require_finished: true}
rollout:
  group_size: 6
  max_new_tokens: 32
train:
  steps: 16
  prompts_per_step: 8
  learning_rate: 1e-5
  schedule: linear
eval:
  every: 0
  temperature: 0
