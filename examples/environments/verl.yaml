# A function tool and a BaseTool for verl. The second gives a reward.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: products.jsonl}
environment:
  tools: [verl_form.py:multiply, verl_form.py:CheckAnswer]
  max_turns: 3
rewards:
  - {name: math}
  - {name: length, limit: 200, unit: characters, weight: 0.1}
rollout: {group_size: 4, max_new_tokens: 48}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
