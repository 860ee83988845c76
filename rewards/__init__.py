"""Scoring completions: the built-in rewards, users' own functions, and the processes that they run in.

Internal to the trainer. Nothing here imports Ray, `grpo` or `rollout_workers`, and only a reward model imports torch.
"""
