# A built-in tool and a typed function, which is also how TRL takes `tools`.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: products.jsonl}
environment:
  tools: [calculator, own_form.py:digit_sum]
  max_turns: 3
rewards:
  - {name: math}
rollout: {group_size: 4, max_new_tokens: 48}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
