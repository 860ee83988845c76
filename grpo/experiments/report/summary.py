"""The numbers of a report: which logged metrics it shows, and their final values, curves and times.

As a dict, a Summary is the content of summary.json.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from grpo.experiments.report.frontier import Frontier, find_frontier
from grpo.experiments.report.notes import fairness_notes, run_notes, seed_notes
from grpo.experiments.report.statistics import CONFIDENCE, Difference, Estimate, estimate, paired
from grpo.experiments.report.study import Arm, Run, Study, controls_of, differences
from grpo.runs.logs import Rows, key_in, split_key

HELD_OUT = {
    "reward/mean": "reward",
    "kl/per_token": "KL per token",
    "kl/per_sequence": "KL per sequence",
    "teacher/kl": "KL to the teacher",
    "entropy": "entropy",
    "diversity": "diversity",
    "length/mean": "length",
    "truncated/fraction": "share truncated",
}
TRAINING = {
    "supervised/loss": "supervised loss",
    "kl/mean": "KL per token (k3)",
    "teacher/kl": "KL to the teacher",
    "entropy": "entropy",
    "length/mean": "length",
    "truncated/fraction": "share truncated",
    "groups/equal_fraction": "share of equal groups",
    "clip/fraction": "clip share",
    "grad_norm": "gradient norm",
}
# A run without held-out prompts is summarised by these training metrics and by its training rewards.
WITHOUT_HELD_OUT = ("supervised/loss", "kl/mean", "teacher/kl", "entropy", "length/mean", "truncated/fraction")
BLIND_REWARD = "reward/control"  # what a control arm is trained on
PHASES = ("start", "sample", "reward", "learn", "sync", "eval", "save")
MOST_POINTS = 200  # in a curve
SUMMARY_VERSION = 1
COMPARED_WITH_CONTROLS = ("pass@1", "reward/mean")
ROUNDING = 1e-12  # a mean gain this small is only rounding error, and no share of it is reported

Titles = dict[str, str]  # by the key in the logs
Curve = dict[float, Estimate]
BySeed = dict[str, dict[int, float]]  # by metric, and then by seed


@dataclass(frozen=True)
class ArmSummary:
    name: str
    grid: dict[str, Any]
    baseline: str | None
    seeds: list[int]  # those that its metrics are averaged over
    step: int | None  # None also if its runs ended at different steps
    provisional: bool  # none of its runs has finished
    metrics: dict[str, Estimate]
    differences: dict[str, Difference]
    control: str | None
    start: dict[str, Estimate]  # at step 0, over the same seeds
    prompts: dict[str, int]  # held out, by the key in the logs. If its runs differ, it is the fewest.
    fork_at: int | None  # the step of the base that its runs started from
    at_fork: dict[str, Estimate]
    before_warm_up: dict[str, Estimate]  # with a supervised warm-up, after which comes step 0


@dataclass(frozen=True)
class RunSummary:
    arm: str
    seed: int
    path: str
    status: str
    error: str | None
    steps: int
    metrics: dict[str, float]  # at its latest step
    start: dict[str, float]
    prompts: dict[str, int]


@dataclass(frozen=True)
class BeyondControl:
    """How much more an arm gained than a control, which was trained on a blind reward or on the wrong images.

    All three differences are over the same seeds, so `beyond` is `gain` minus `control_gain`.
    """

    arm: str
    control: str  # an arm's name
    metric: str
    set: str | None
    gain: Difference  # the last evaluation minus that of step 0, or of the fork
    control_gain: Difference
    beyond: Difference
    share_beyond: float | None  # of the gain, if that is positive


@dataclass(frozen=True)
class Summary:
    format_version: int
    name: str
    confidence: float
    titles: dict[str, str]
    arms: list[ArmSummary]
    runs: list[RunSummary]
    settings: dict[str, dict[str, Any]]
    notes: list[str]
    time: dict[str, dict[str, float]]
    sets: list[str]  # the evaluation sets, if there are several
    controls: list[BeyondControl]
    frontier: Frontier | None


def summarise(study: Study) -> Summary:
    by_set = summary_titles([run for arm in study.arms for run in arm.counted])
    sets = [name for name in by_set if name is not None]
    titles = by_set[None] | {key: f"{title} on {name}" for name in sets for key, title in by_set[name].items()}
    keys = list(titles)
    start = {arm.name: by_seed(dict.fromkeys(arm.counted, 0), keys) for arm in study.arms}
    fork = {arm.name: by_seed({run: run.fork_at for run in arm.counted}, keys) for arm in study.arms}
    end = {arm.name: by_seed(reported_steps(arm), keys) for arm in study.arms}
    final = {arm.name: end[arm.name] for arm in study.arms if arm.finished}
    arms = [
        _arm(arm, sets, start[arm.name], fork[arm.name], end[arm.name], final.get(arm.baseline or "", {}))
        for arm in study.arms
    ]
    controls = list(_beyond_controls(study.arms, sets, fork, end))
    gaps = [gap for arm in arms for gap in arm.differences.values()] + [found.beyond for found in controls]
    if frontier := find_frontier(study.arms, final):
        gaps += [at.difference for comparison in frontier.comparisons for at in comparison.at]
    return Summary(
        format_version=SUMMARY_VERSION,
        name=study.name,
        confidence=CONFIDENCE,
        titles=titles,
        arms=arms,
        runs=[_run(arm, run, sets, keys) for arm in study.arms for run in arm.runs],
        settings=differences(study.configs),
        notes=fairness_notes(study.configs) + run_notes(study) + seed_notes(study, final, gaps),
        time={arm.name: seconds(arm) for arm in study.arms if arm.counted},
        sets=sets,
        controls=controls,
        frontier=frontier,
    )


def _beyond_controls(
    arms: Sequence[Arm], sets: Sequence[str], start: Mapping[str, BySeed], end: Mapping[str, BySeed]
) -> Iterator[BeyondControl]:
    """`start` and `end` have each arm's metrics where its own training began and ended, by the arm's name."""

    def gains(arm: Arm, key: str) -> dict[int, float]:
        before, after = start[arm.name].get(key, {}), end[arm.name].get(key, {})
        return {seed: after[seed] - before[seed] for seed in after if seed in before}

    keys = {key_in(name, key): name for name in (None, *sets) for key in COMPARED_WITH_CONTROLS}
    for arm in (arm for arm in arms if arm.finished and not arm.control):
        for control in (control for control in controls_of(arm, arms) if control.finished):
            for key, name in keys.items():
                ours, theirs = gains(arm, key), gains(control, key)
                zero = dict.fromkeys(ours.keys() & theirs.keys(), 0.0)
                gain, control_gain, beyond = paired(ours, zero), paired(theirs, zero), paired(ours, theirs)
                if gain and control_gain and beyond:
                    share = beyond.mean / gain.mean if gain.mean > ROUNDING else None
                    yield BeyondControl(arm.name, control.name, key, name, gain, control_gain, beyond, share)


def _arm(arm: Arm, sets: list[str], start: BySeed, fork: BySeed, end: BySeed, baseline: BySeed) -> ArmSummary:
    steps, counts = set(reported_steps(arm).values()), [_prompts(run, sets) for run in arm.counted]
    fork_at = max((run.fork_at for run in arm.counted), default=0)
    early: dict[str, list[Any]] = {key: [run.before_warm_up.get(key) for run in arm.counted] for key in start}
    return ArmSummary(
        name=arm.name,
        grid=arm.grid,
        baseline=arm.baseline,
        seeds=sorted(run.seed for run in arm.counted),
        step=steps.pop() if len(steps) == 1 else None,
        provisional=not arm.finished,
        metrics=_means(end),
        differences={key: gap for key in end if arm.finished and (gap := paired(end[key], baseline.get(key, {})))},
        control=arm.control,
        start=_means(start),
        prompts={key: min(other[key] for other in counts if key in other) for own in counts for key in own},
        fork_at=fork_at or None,
        at_fork=_means(fork) if fork_at else {},
        before_warm_up={key: estimate(found) for key, found in early.items() if None not in found},
    )


def _run(arm: Arm, run: Run, sets: list[str], keys: list[str]) -> RunSummary:
    latest, start = metrics_at(run, last_step([run]), keys), metrics_at(run, 0, keys)
    return RunSummary(
        arm.name, run.seed, run.label, run.status, run.error, len(run.metrics), latest, start, _prompts(run, sets)
    )


def _means(metrics: BySeed) -> dict[str, Estimate]:
    return {key: estimate(list(values.values())) for key, values in metrics.items()}


def _prompts(run: Run, sets: list[str]) -> dict[str, int]:
    found = metrics_at(run, last_step([run]), [key_in(name, "prompts") for name in (None, *sets)])
    return {key: int(count) for key, count in found.items()}


def held_out_titles(runs: Sequence[Run]) -> dict[str | None, Titles]:
    """The titles of the evaluation metrics for each evaluation set, and under None for all sets together."""
    found = list(dict.fromkeys(key for run in runs for row in run.evaluations for key in row))
    passes = [key for key in found if re.fullmatch(r"pass@\d+", key)]  # pass@1/low is the end of an interval
    passes.sort(key=lambda key: int(key.removeprefix("pass@")))
    parts = _reward_parts(found)
    titles = {"reward/mean": "reward"} | {key: key for key in passes} | (parts if len(parts) > 1 else {}) | HELD_OUT
    return _by_source(titles, found)


def training_titles(runs: Sequence[Run]) -> dict[str | None, Titles]:
    """The titles of the training metrics for each data source, and under None for all sources together."""
    found = list(dict.fromkeys(key for run in runs for row in run.metrics for key in row))
    parts = _reward_parts(found)
    if any(run.is_blind for run in runs):
        parts[BLIND_REWARD] = "blind reward (controls only)"
    titles = {"reward/mean": "reward"} | (parts if len(parts) > 1 else {}) | TRAINING
    return _by_source(titles, found)


def curve_kinds(runs: Sequence[Run]) -> list[tuple[str, str, dict[str | None, Titles]]]:
    """For each kind of curve: its name, the attribute of a Run that has its log, and its titles."""
    return [("training", "metrics", training_titles(runs)), ("held-out", "evaluations", held_out_titles(runs))]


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
    """The mean time that a run of the arm spent in each phase. The steps before a fork are not its own."""

    def in_step(row: dict[str, Any], phase: str) -> float:
        if phase == "learn" and "staleness/lag" in row:  # it overlaps the other phases, so count only the rest
            return row["time/step"] - sum(row[f"time/{other}"] for other in ("sample", "reward", "sync"))
        return row.get(f"time/{phase}") or 0

    def spent(run: Run, phase: str) -> float:
        own = (row for row in run.metrics if row["step"] > run.fork_at)
        return sum(in_step(row, phase) for row in own) + run.facts.get("seconds", {}).get(phase, 0)

    return {phase: fmean(spent(run, phase) for run in arm.counted) for phase in PHASES} if arm.counted else {}
