# An environment in this project's own form. Its steps give the reward.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: secrets.jsonl}
environment:
  factory: own_form.py:Game
  settings: {cost: 0.1}
  max_turns: 4
rollout: {group_size: 4, max_new_tokens: 48}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
