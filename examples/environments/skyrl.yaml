# One of skyrl-gym's own environments. It needs `pip install skyrl-gym`.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: products.jsonl}
environment:
  factory: skyrl_gym.envs.gsm8k.multi_turn_env:GSM8kMultiTurnEnv
  max_turns: 3
rewards:
  - {name: length, limit: 200, unit: characters, weight: 0.1}
rollout: {group_size: 4, max_new_tokens: 48}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
