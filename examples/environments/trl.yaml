# An `environment_factory` for TRL, with a reward that reads the environments.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: secrets.jsonl}
environment:
  factory: trl_form.py:Safe
  max_turns: 4
rewards:
  - {function: trl_form.py:few_tries, weight: 0.1}
  - {name: length, limit: 200, unit: characters, weight: 0.1}
rollout: {group_size: 4, max_new_tokens: 48}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
