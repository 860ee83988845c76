model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
environment: {verifiers: verifiers_reverse.py, settings: {letters: 3}}
data: {eval_fraction: 0.05}
rollout: {group_size: 4, max_new_tokens: 12}
train: {steps: 5, prompts_per_step: 4, learning_rate: 1e-5}
