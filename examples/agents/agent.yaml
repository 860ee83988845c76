model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: arithmetic}
environment: {agent: agent.py:solve, max_turns: 2}
rewards: [math]
rollout: {group_size: 4, max_new_tokens: 24}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
