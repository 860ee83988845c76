"""The numbers of a report. As a dict, a Summary is summary.json."""

from dataclasses import dataclass
from typing import Any

from grpo.experiments.report.differences import differences
from grpo.experiments.report.fairness import fairness_notes
from grpo.experiments.report.measures import common_step, figures_at, seconds, summary_titles
from grpo.experiments.report.notes import run_notes, seed_notes
from grpo.experiments.report.statistics import CONFIDENCE, Difference, Estimate, estimate, paired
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
    gaps_found = [gap for arm in arms for gap in arm.differences.values()]
    notes = fairness_notes(study.configs) + run_notes(study) + seed_notes(study, final, gaps_found)
    time = {arm.name: seconds(arm) for arm in study.arms if arm.counted}
    return Summary(SUMMARY_VERSION, study.name, CONFIDENCE, titles, arms, runs, differences(study.configs), notes, time)


def _by_seed(arm: Arm, keys: list[str]) -> BySeed:
    step = common_step(arm.counted)
    figures = {run.seed: figures_at(run, step, keys) for run in sorted(arm.counted, key=lambda run: run.seed)}
    table = {key: {seed: row[key] for seed, row in figures.items() if key in row} for key in keys}
    return {key: values for key, values in table.items() if values}
