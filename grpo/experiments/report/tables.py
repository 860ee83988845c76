"""A summary as text: cells for the terminal and the page, and CSV files."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from grpo.experiments.report.measures import TRAINING, curve, held_out_titles
from grpo.experiments.report.statistics import Estimate
from grpo.experiments.report.study import Study
from grpo.experiments.report.summary import ArmSummary, Summary
from grpo.terminal import columns, printable

TERMINAL_COLUMNS = 4
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")


def cell(summary: Summary, key: str, value: Estimate | None, sign: str = "") -> str:
    """With the decimals that give the column's largest mean three digits."""
    if value is None:
        return "-"
    largest = max(abs(arm.metrics[key].mean) for arm in summary.arms if key in arm.metrics)
    decimals = min(max(2 - math.floor(math.log10(largest)), 0), 8) if largest else 3
    margin = "" if value.high is None else f" ± {value.high - value.mean:.{decimals}f}"
    return f"{value.mean:{sign}.{decimals}f}{margin}"


def seeds_cell(summary: Summary, arm: ArmSummary) -> str:
    runs = [run for run in summary.runs if run.arm == arm.name]
    failed = sum(run.status == "failed" for run in runs)
    parts = [f"{len(arm.seeds)} of {len(runs)}" if len(arm.seeds) < len(runs) else str(len(runs))]
    if failed:
        parts.append(f"{failed} failed")
    if arm.provisional and arm.metrics:
        parts.append(f"at step {arm.step}")
    return ", ".join(parts)


def verdicts(summary: Summary) -> Iterator[str]:
    for arm in summary.arms:
        found = defaultdict(list)
        for key, gap in arm.differences.items():
            found[gap.verdict].append(summary.titles[key])
        parts = [f"{verdict}: {', '.join(found[verdict])}" for verdict in sorted(found)]
        if parts:
            yield f"{arm.name} against {arm.baseline}. {'. '.join(part[0].upper() + part[1:] for part in parts)}."


def for_terminal(summary: Summary) -> list[str]:
    keys, lines = list(summary.titles), []
    for start in range(0, max(len(keys), 1), TERMINAL_COLUMNS):
        part = keys[start : start + TERMINAL_COLUMNS]
        rows = [["arm", "seeds", *map(summary.titles.__getitem__, part)]]
        for arm in summary.arms:
            rows.append([arm.name, seeds_cell(summary, arm), *(cell(summary, k, arm.metrics.get(k)) for k in part)])
            if arm.differences:
                rows.append(
                    [f"  less {arm.baseline}", "", *(cell(summary, k, arm.differences.get(k), "+") for k in part)]
                )
        lines += [*columns(rows), ""]
    legend = f"Means over seeds, and differences paired by seed, ± a {summary.confidence:.0%} interval."
    return lines + [printable(line) for line in (legend, *verdicts(summary), *summary.notes)]


def write_csv_files(study: Study, summary: Summary, folder: Path) -> None:
    estimate = ["n", "mean", "low", "high"]
    gap = ["baseline", "pairs", "difference", "difference_low", "difference_high", "verdict"]
    rows = (
        [arm.name, key, arm.step, *astuple(value), arm.baseline]
        + (list(astuple(arm.differences[key])) if key in arm.differences else [None] * 5)
        for arm in summary.arms
        for key, value in arm.metrics.items()
    )
    _write(folder / "summary.csv", ["arm", "metric", "step", *estimate, *gap], rows)
    rows = ([r.arm, r.seed, r.path, r.status, r.steps, *map(r.metrics.get, summary.titles)] for r in summary.runs)
    _write(folder / "runs.csv", ["arm", "seed", "path", "status", "steps", *summary.titles], rows)
    kinds = (("training", "metrics", TRAINING), ("held-out", "evaluations", held_out_titles(study.runs)))
    rows = (
        [arm.name, samples, key, step, *astuple(value)]
        for arm in study.arms
        for samples, log, titles in kinds
        for key in titles
        for step, value in curve([getattr(run, log) for run in arm.counted], key).items()
    )
    _write(folder / "curves.csv", ["arm", "samples", "metric", "step", *estimate], rows)


def _write(path: Path, header: list[str], rows: Iterable[list[Any]]) -> None:
    """A spreadsheet would run a text that begins like a formula, unless an apostrophe comes first."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        safe = ([f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v for v in row] for row in rows)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([header, *safe])
