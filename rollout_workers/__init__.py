"""What runs inside a rollout worker: the engines, and the receiving end of a weight sync.

Internal to the trainer. Nothing here imports `grpo` or `rewards`.
"""
