"""Scoring completions: the built-in rewards, users' own functions, and the processes that they run in.

Start at `scorer`. It runs in the driver, and has a `runner` for each reward, which sends samples to a `pool` of
processes. In each of those, `reward` loads the user's code and calls it in one of the `forms`.

The package is internal to the trainer. Nothing here imports Ray, `grpo` or `rollout_workers`, and only a reward model
imports torch.
"""
