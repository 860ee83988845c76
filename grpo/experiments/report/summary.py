"""The numbers of a report. As a dict, a Summary is summary.json."""

from dataclasses import dataclass
from typing import Any

from grpo.experiments.report.differences import differences, experiment
from grpo.experiments.report.fairness import fairness_notes
from grpo.experiments.report.measures import common_step, figures_at, seconds, summary_titles
from grpo.experiments.report.statistics import CONFIDENCE, ENOUGH_SEEDS, Difference, Estimate, estimate, paired
from grpo.experiments.report.study import Arm, Study

SUMMARY_VERSION = 1
BySeed = dict[str, dict[int, float]]


@dataclass(frozen=True)
class ArmSummary:
    name: str
    grid: dict[str, Any]
    baseline: str | None
    seeds: list[int]  # that its figures are from
    step: int | None
    provisional: bool  # none of its runs has finished
    metrics: dict[str, Estimate]
    differences: dict[str, Difference]


@dataclass(frozen=True)
class RunSummary:
    arm: str
    seed: int
    path: str
    status: str
    error: str | None
    steps: int
    metrics: dict[str, float]  # its latest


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


def summarise(study: Study) -> Summary:
    titles = summary_titles(study.arms)
    keys = list(titles)
    final = {arm.name: _by_seed(arm, keys) for arm in study.arms if arm.finished}
    arms = []
    for arm in study.arms:
        own, theirs = _by_seed(arm, keys), final.get(arm.baseline or "", {}) if arm.finished else {}
        gaps = {key: gap for key in own if (gap := paired(own[key], theirs.get(key, {})))}
        means = {key: estimate(list(values.values())) for key, values in own.items()}
        seeds, step = sorted(run.seed for run in arm.counted), common_step(arm.counted)
        arms.append(ArmSummary(arm.name, arm.grid, arm.baseline, seeds, step, not arm.finished, means, gaps))
    runs = [
        RunSummary(arm.name, r.seed, r.label, r.status, r.error, len(r.metrics), figures_at(r, common_step([r]), keys))
        for arm in study.arms
        for r in arm.runs
    ]
    notes = fairness_notes(study.configs) + _run_notes(study) + _seed_notes(arms)
    time = {arm.name: seconds(arm) for arm in study.arms if arm.counted}
    return Summary(SUMMARY_VERSION, study.name, CONFIDENCE, titles, arms, runs, differences(study.configs), notes, time)


def _by_seed(arm: Arm, keys: list[str]) -> BySeed:
    step = common_step(arm.counted)
    figures = {run.seed: figures_at(run, step, keys) for run in sorted(arm.counted, key=lambda run: run.seed)}
    table = {key: {seed: row[key] for seed, row in figures.items() if key in row} for key in keys}
    return {key: values for key, values in table.items() if values}


def _run_notes(study: Study) -> list[str]:
    notes = []
    for arm in study.arms:
        if failed := [str(run.seed) for run in arm.runs if run.status == "failed"]:
            bias = " If its settings caused that, its other seeds flatter it." * bool(arm.counted)
            notes.append(f"{arm.name} failed with seed {', '.join(failed)}, which is left out.{bias}")
        if waiting := [str(run.seed) for run in arm.runs if run.status not in ("failed", "finished")]:
            effect = "which is left out" if arm.finished else "so it is provisional, and is compared with nothing"
            notes.append(f"{arm.name} has not finished seed {', '.join(waiting)}, {effect}.")
        configs = [experiment(run.config) for run in arm.counted if run.config]
        if any(config != configs[0] for config in configs):
            notes.append(f"The runs of {arm.name} differ in more than their seed. See their config.yaml.")
        if any(entry.get("altered") for run in arm.counted for entry in run.facts.get("resumes", [])):
            notes.append(
                f"A run of {arm.name} was resumed with --allow-changes, as another experiment. See its run.json."
            )
    runs, differing = [run for arm in study.arms for run in arm.counted], differences(study.configs)
    for key in sorted({key for run in runs for key in run.facts.get("fingerprints", {})}):
        contents = {run.facts.get("fingerprints", {}).get(key) for run in runs} - {None}
        if len(contents) > 1 and not any(
            other.startswith((key.partition(".")[0], "model.name")) for other in differing
        ):
            notes.append(f"{key} did not hold the same for all runs, although the settings are the same.")
    return notes


def _seed_notes(arms: list[ArmSummary]) -> list[str]:
    notes, done = [], {arm.name: set(arm.seeds) for arm in arms if not arm.provisional}
    if any(len(seeds) < ENOUGH_SEEDS for seeds in done.values()):
        notes.append(f"With fewer than {ENOUGH_SEEDS} seeds there are too few to tell a difference from noise.")
    for arm in arms:
        if arm.name in done and arm.baseline in done and not done[arm.name] & done[arm.baseline]:
            notes.append(f"{arm.name} and {arm.baseline} have no seed in common, so they cannot be paired.")
    judged = [gap for arm in arms for gap in arm.differences.values() if gap.verdict != "identical"]
    if any(gap.verdict in ("higher", "lower") for gap in judged) and len(judged) > 1:
        notes.append(
            f"Each interval stands alone: where nothing differs, 1 comparison in {1 / (1 - CONFIDENCE):.0f} still "
            f"reads higher or lower, and there are {len(judged)} here."
        )
    return notes
