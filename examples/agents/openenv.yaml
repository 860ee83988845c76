# Start openenv_server.py first. A row's columns go to its `reset`.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: openenv.jsonl}
environment:
  openenv: ws://127.0.0.1:8000/ws
  max_concurrent: 16  # the server's max_concurrent_envs
  max_turns: 4
rollout: {group_size: 4, max_new_tokens: 48}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
