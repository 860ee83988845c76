"""Which logged metrics a report shows and under what titles, and their final values, curves and times."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from grpo.experiments.report.statistics import Estimate, estimate
from grpo.experiments.report.study import Arm, Run
from grpo.runs.logs import Rows, key_in, split_key

HELD_OUT = {
    "reward/mean": "reward",
    "kl/per_token": "KL per token",
    "kl/per_sequence": "KL per sequence",
    "entropy": "entropy",
    "diversity": "diversity",
    "length/mean": "length",
    "truncated/fraction": "share truncated",
}
TRAINING = {
    "kl/mean": "KL per token (k3)",
    "entropy": "entropy",
    "length/mean": "length",
    "truncated/fraction": "share truncated",
    "groups/equal_fraction": "share of equal groups",
    "clip/fraction": "clip share",
    "grad_norm": "gradient norm",
}
# A run without held-out prompts is summarised by these training metrics and by its training rewards.
WITHOUT_HELD_OUT = ("kl/mean", "entropy", "length/mean", "truncated/fraction")
BLIND_REWARD = "reward/control"  # what a control arm is trained on
PHASES = ("start", "sample", "reward", "learn", "sync", "eval", "save")
MOST_POINTS = 200  # in a curve

Titles = dict[str, str]  # by the key in the logs
Curve = dict[float, Estimate]
BySeed = dict[str, dict[int, float]]  # by metric, and then by seed


def held_out_titles(runs: Sequence[Run]) -> dict[str | None, Titles]:
    """The titles of the evaluation metrics for each evaluation set, and under None for all sets together."""
    found = list(dict.fromkeys(key for run in runs for row in run.evaluations for key in row))
    passes = sorted((key for key in found if key.startswith("pass@")), key=lambda key: int(key.removeprefix("pass@")))
    parts = _reward_parts(found)
    titles = {"reward/mean": "reward"} | {key: key for key in passes} | (parts if len(parts) > 1 else {}) | HELD_OUT
    return _by_source(titles, found)


def training_titles(runs: Sequence[Run]) -> dict[str | None, Titles]:
    """The titles of the training metrics for each data source, and under None for all sources together."""
    found = list(dict.fromkeys(key for run in runs for row in run.metrics for key in row))
    parts = _reward_parts(found)
    if any(run.control for run in runs):
        parts[BLIND_REWARD] = "blind reward (controls only)"
    titles = {"reward/mean": "reward"} | (parts if len(parts) > 1 else {}) | TRAINING
    return _by_source(titles, found)


def summary_titles(runs: Sequence[Run]) -> dict[str | None, Titles]:
    """The titles of the summary's columns. Training metrics are added only if a run has no held-out prompts."""
    titles = held_out_titles(runs)
    if any(run.metrics and not run.evaluations for run in runs):
        titles[None] |= {
            f"train/{key}": f"training {title}"
            for key, title in training_titles(runs)[None].items()
            if key in WITHOUT_HELD_OUT or key.startswith("reward/")
        }
    return titles


def _reward_parts(keys: Sequence[str]) -> Titles:
    labels = [found[1] for key in keys if (found := re.fullmatch(r"reward/([^/]+)", key))]
    return {f"reward/{label}": f"{label} reward" for label in labels if label not in ("mean", "std")}


def _by_source(titles: Titles, found: Sequence[str]) -> dict[str | None, Titles]:
    logged = set(found)
    return {
        source: {key_in(source, key): title for key, title in titles.items() if key_in(source, key) in logged}
        for source in dict.fromkeys([None, *(split_key(key)[0] for key in found)])
    }


def last_step(runs: Sequence[Run]) -> int | None:
    """The latest step at which all of the runs have been measured."""
    steps = [{row["step"] for row in run.evaluations or run.metrics} for run in runs]
    return max(set.intersection(*steps), default=None) if steps else None


def reported_steps(arm: Arm) -> dict[Run, int | None]:
    """The step to report for each run: where it finished, or else the latest that all runs in progress have reached."""
    return {run: last_step([run] if arm.finished else arm.counted) for run in arm.counted}


def by_seed(steps: Mapping[Run, int | None], keys: Sequence[str]) -> BySeed:
    metrics = {run.seed: metrics_at(run, steps[run], keys) for run in sorted(steps, key=lambda run: run.seed)}
    table = {key: {seed: row[key] for seed, row in metrics.items() if key in row} for key in keys}
    return {key: values for key, values in table.items() if values}


def metrics_at(run: Run, step: int | None, keys: Sequence[str]) -> dict[str, float]:
    """The evaluation at that step. A key under `train/` gets its mean over the last tenth of the steps up to there."""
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
    """The metric's mean and interval at each step, over the runs that have logged that step."""
    longest = max(logs, key=len, default=[])
    width = math.ceil(longest[-1]["step"] / MOST_POINTS) if len(longest) > MOST_POINTS else 1
    each = [series(rows, key, width) for rows in logs]
    steps = sorted({step for values in each for step in values})
    return {step: estimate([values[step] for values in each if step in values]) for step in steps}


def seconds(arm: Arm) -> dict[str, float]:
    """The mean time that a run of the arm spent in each phase."""

    def in_step(row: dict[str, Any], phase: str) -> float:
        if phase == "learn" and "staleness/lag" in row:  # it overlaps the other phases, so count only the rest
            return row["time/step"] - sum(row[f"time/{other}"] for other in ("sample", "reward", "sync"))
        return row.get(f"time/{phase}") or 0

    def spent(run: Run, phase: str) -> float:
        return sum(in_step(row, phase) for row in run.metrics) + run.facts.get("seconds", {}).get(phase, 0)

    return {phase: fmean(spent(run, phase) for run in arm.counted) for phase in PHASES} if arm.counted else {}
