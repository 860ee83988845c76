# Distils SmolLM2-360M-Instruct into the 135M model on grade-school word problems (Cobbe et al. 2021), on 2 CPU cores.
# Only the questions are used: there is no reward. docs/algorithms.md explains it.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  kl: exact  # with so few tokens in a step, each must say as much as it can
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  prompt_field: question
rollout:
  group_size: 4  # one would do, but a group shares the cost of reading its prompt
  max_new_tokens: 32  # a sample that is cut off teaches as well as one that ends
algorithm:
  aggregation: token-mean
train:
  steps: 20
  prompts_per_step: 4
  learning_rate: 5e-5
  schedule: linear
  warmup_steps: 2
eval:
  every: 0
  max_prompts: 32
  samples: 2
