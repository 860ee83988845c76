# Competition problems (Hendrycks et al. 2021) with a Python interpreter, on one machine with 8 GPUs of 80 GB. The tool
# needs bubblewrap on that machine. Not tuned.
model:
  name: Qwen/Qwen2.5-7B-Instruct
data:
  train: nlile/hendrycks-MATH-benchmark
  eval: nlile/hendrycks-MATH-benchmark
  prompt_field: problem
  prompt_template: |-
    {problem}
    Think step by step, and use Python's standard library where it helps. Give the final answer in \boxed{}.
environment:
  tools: [python]
  max_turns: 4
  max_observation_tokens: 256
  reproducible: false  # a slow program then holds up only its own episode
  max_concurrent: 512
rewards:
  - {name: math, require_finished: true}
rollout:
  workers: 8
  group_size: 8
  max_new_tokens: 1024
learner:
  workers: 8
  micro_batch_tokens: 16384
  logit_chunk_tokens: 1024
train:
  steps: 300
  prompts_per_step: 64
  learning_rate: 1e-6
eval:
  every: 25
  temperature: 0
