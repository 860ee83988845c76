# An agent for OpenRLHF. Its steps give the reward.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: products.jsonl}
environment:
  factory: openrlhf_form.py:AgentExecutor
  max_turns: 3
rollout: {group_size: 4, max_new_tokens: 48}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
