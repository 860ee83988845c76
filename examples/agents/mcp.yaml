# The tools of an MCP server, of which each episode starts its own.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../environments/products.jsonl}
environment:
  mcp: [{command: [python, mcp_server.py]}]
  max_turns: 3
  max_concurrent: 4
rewards:
  - {name: math}
rollout: {group_size: 4, max_new_tokens: 48}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
