"""Prints what some savings cost in noise: `python -m benchmarks.speed.noise RUN STEPS SETTING=VALUE…`.

It trains again on the batches of a run that had none of them, and computes each one's gradient before each update.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.speed.limit import batches
from benchmarks.speed.peer import describe, planned
from benchmarks.speed.watch import rows_of
from grpo.config.loading import load_config, parse_overrides
from grpo.learner.learner import Learner
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup, Trajectory


def with_logprobs(learner: Learner, groups: list[TrainingGroup]) -> list[TrainingGroup]:
    """A run does not save the sampler's."""
    found = iter(learner.logprobs([each for group in groups for each in group.trajectories]))

    def scored(each: Trajectory) -> Trajectory:
        return Trajectory(each.token_ids, each.sampled_positions, next(found))

    return [replace(group, trajectories=tuple(map(scored, group.trajectories))) for group in groups]


def gradient(learner: Learner, groups: list[TrainingGroup], step: int, updates: bool) -> tuple[torch.Tensor, float]:
    """Before clipping, and the learner's seconds."""
    found = list[torch.Tensor]()

    def record(update: Any) -> None:
        found.extend(p.grad.clone() for p in learner.model.parameters() if p.grad is not None)
        update.tokens *= updates  # without any, it is not applied
        Learner._apply(learner, update)

    learner._apply = record  # type: ignore[method-assign]
    seconds = learner.step(groups, compute_advantages(learner.algorithm, groups), step).seconds
    return torch.nn.utils.parameters_to_vector(found), seconds


def main() -> None:
    run, steps, savings = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    source, plain = str(run / "config.yaml"), {"algorithm.thinning": False}
    plan = planned(source, [])
    learner, rows = Learner(plan.learner_spec), {name: list[list[float]]() for name in ("none", *savings)}
    for step, stored in enumerate(batches(describe(plan), run)[:steps], 1):
        groups, found = with_logprobs(learner, stored), {}
        for name in (*savings, "none"):
            learner.algorithm = load_config(source, plain | parse_overrides([name] * (name != "none"))).algorithm
            found[name] = gradient(learner, groups, step, updates=name == "none")
        whole = found["none"][0]
        for name, (own, seconds) in found.items():  # an unbiased saving adds noise that is orthogonal to the whole
            rows[name].append([seconds, float(whole.square().sum() + (own - whole).square().sum())])
        print(step, {name: own[-1] for name, own in rows.items()}, file=sys.stderr)
    # At the first step the reference makes no pass, and the KL term has no gradient.
    rest = fmean(row["time/step"] - row["time/learn"] for row in rows_of(run / "metrics.jsonl")[1:steps])
    means = {name: [fmean(column) for column in zip(*own[1:], strict=True)] for name, own in rows.items()}
    print(json.dumps({name: [seconds + rest, square] for name, (seconds, square) in means.items()}))


if __name__ == "__main__":
    main()
