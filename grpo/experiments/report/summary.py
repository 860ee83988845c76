"""The numbers of a report. As a dict, a Summary is the content of summary.json."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo.experiments.report.measures import (
    BySeed,
    by_seed,
    last_step,
    metrics_at,
    reported_steps,
    seconds,
    summary_titles,
)
from grpo.experiments.report.notes import fairness_notes, run_notes, seed_notes
from grpo.experiments.report.statistics import CONFIDENCE, Difference, Estimate, estimate, paired
from grpo.experiments.report.study import Arm, Run, Study, controls_of, differences
from grpo.runs.logs import key_in

SUMMARY_VERSION = 1
COMPARED_WITH_CONTROLS = ("pass@1", "reward/mean")
ROUNDING = 1e-12  # a mean gain this small is only rounding error, and no share of it is reported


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
    """How much more an arm gained than a control, which was trained on a reward that is blind to the answer.

    All three differences are over the same seeds, so `beyond` is `gain` minus `control_gain`.
    """

    arm: str
    control: str  # an arm's name
    metric: str
    set: str | None
    gain: Difference  # the last evaluation minus that of step 0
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


def summarise(study: Study) -> Summary:
    by_set = summary_titles([run for arm in study.arms for run in arm.counted])
    sets = [name for name in by_set if name is not None]
    titles = by_set[None] | {key: f"{title} on {name}" for name in sets for key, title in by_set[name].items()}
    keys = list(titles)
    start = {arm.name: by_seed(dict.fromkeys(arm.counted, 0), keys) for arm in study.arms}
    end = {arm.name: by_seed(reported_steps(arm), keys) for arm in study.arms}
    final = {arm.name: end[arm.name] for arm in study.arms if arm.finished}
    arms = [_arm(arm, sets, start[arm.name], end[arm.name], final.get(arm.baseline or "", {})) for arm in study.arms]
    controls = list(_beyond_controls(study.arms, sets, start, end))
    gaps = [gap for arm in arms for gap in arm.differences.values()] + [found.beyond for found in controls]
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
    )


def _beyond_controls(
    arms: Sequence[Arm], sets: Sequence[str], start: Mapping[str, BySeed], end: Mapping[str, BySeed]
) -> Iterator[BeyondControl]:
    """`start` and `end` have each arm's metrics at step 0 and at its last step, by the arm's name."""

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


def _arm(arm: Arm, sets: list[str], start: BySeed, end: BySeed, baseline: BySeed) -> ArmSummary:
    steps, counts = set(reported_steps(arm).values()), [_prompts(run, sets) for run in arm.counted]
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
