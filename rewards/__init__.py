"""Scoring completions: the built-in rewards, users' own functions, and the processes that they run in.

Start at `scorer`. It runs in the driver, and sends samples through a `pool` of processes for each reward. Each of
those runs `worker`, which loads the reward and calls it in one of the `forms`.

The package is internal to the trainer. Nothing here imports Ray, `grpo` or `rollout_workers`, and only a reward model
imports torch.
"""
