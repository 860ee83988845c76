"""What is read from a run's logs: its final figures, its curves and its time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from grpo.experiments.report.statistics import Estimate, estimate
from grpo.experiments.report.study import Arm, Run
from grpo.runs.logs import Rows

PHASES = ("start", "sample", "reward", "learn", "sync", "eval", "save")
MOST_POINTS = 200
Curve = dict[float, Estimate]
BySeed = dict[str, dict[int, float]]  # by metric, and then by seed


def last_step(runs: Sequence[Run]) -> int | None:
    """The latest step that all of them have been measured at."""
    steps = [{row["step"] for row in run.evaluations or run.metrics} for run in runs]
    return max(set.intersection(*steps), default=None) if steps else None


def reported_steps(arm: Arm) -> dict[Run, int | None]:
    """A finished run counts where it ended, even if that was early. Runs under way count at one step."""
    return {run: last_step([run] if arm.finished else arm.counted) for run in arm.counted}


def by_seed(steps: Mapping[Run, int | None], keys: Sequence[str]) -> BySeed:
    figures = {run.seed: figures_at(run, steps[run], keys) for run in sorted(steps, key=lambda run: run.seed)}
    table = {key: {seed: row[key] for seed, row in figures.items() if key in row} for key in keys}
    return {key: values for key, values in table.items() if values}


def figures_at(run: Run, step: int | None, keys: Sequence[str]) -> dict[str, float]:
    """That step's evaluation, and under `train/` the mean of the tenth of the steps that lead up to it."""
    found = {key: value for row in run.evaluations if row["step"] == step for key, value in row.items()}
    recent = [row for row in run.metrics if step and 0.9 * step < row["step"] <= step]
    for key in (key.removeprefix("train/") for key in keys if key.startswith("train/")):
        values = [row[key] for row in recent if row.get(key) is not None]
        found[f"train/{key}"] = fmean(values) if values else None
    return {key: found[key] + 0 for key in keys if found.get(key) is not None}  # adding 0 turns -0.0 into 0.0


def series(rows: Rows, key: str, width: int) -> dict[float, float]:
    """Steps are averaged in bins of that width, each named by its middle."""
    bins = defaultdict(list)
    for row in rows:
        if row.get(key) is not None:
            step = row["step"]
            bins[step if width == 1 or not step else math.ceil(step / width) * width - (width - 1) / 2].append(row[key])
    return {step: fmean(values) for step, values in bins.items()}


def curve(logs: Sequence[Rows], key: str) -> Curve:
    """Over the runs that have each step."""
    longest = max(logs, key=len, default=[])
    width = math.ceil(longest[-1]["step"] / MOST_POINTS) if len(longest) > MOST_POINTS else 1
    each = [series(rows, key, width) for rows in logs]
    steps = sorted({step for values in each for step in values})
    return {step: estimate([values[step] for values in each if step in values]) for step in steps}


def seconds(arm: Arm) -> dict[str, float]:
    """For one run, on average."""

    def in_step(row: dict[str, Any], phase: str) -> float:
        if phase == "learn" and "staleness/lag" in row:  # only what the other phases do not hide
            return row["time/step"] - sum(row[f"time/{other}"] for other in ("sample", "reward", "sync"))
        return row.get(f"time/{phase}") or 0

    def spent(run: Run, phase: str) -> float:
        return sum(in_step(row, phase) for row in run.metrics) + run.facts.get("seconds", {}).get(phase, 0)

    return {phase: fmean(spent(run, phase) for run in arm.counted) for phase in PHASES} if arm.counted else {}
