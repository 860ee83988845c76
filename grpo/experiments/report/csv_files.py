"""A report's numbers as CSV files. A column keeps its place, so a new one goes at the end."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from grpo.experiments.report.measures import curve
from grpo.experiments.report.study import Study
from grpo.experiments.report.summary import Summary
from grpo.experiments.report.titles import held_out_titles, training_titles
from grpo.runs.logs import key_in, split_key

ESTIMATE = ["n", "mean", "low", "high"]
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_FIRST_IN_RUNS = re.compile(r"pass@\d+|(train/)?(reward/mean|kl/\w+|entropy|diversity|length/mean)")
Lines = Iterator[list[Any]]  # the header, and then the rows


def write_csv_files(study: Study, summary: Summary, folder: Path) -> None:
    _write(folder / "summary.csv", _summary(summary))
    _write(folder / "runs.csv", _runs(summary))
    _write(folder / "curves.csv", _curves(study))
    if summary.controls:
        _write(folder / "controls.csv", _controls(summary))
    else:  # an earlier report's
        (folder / "controls.csv").unlink(missing_ok=True)


def _summary(summary: Summary) -> Lines:
    gaps = ["baseline", "pairs", "difference", "difference_low", "difference_high", "verdict"]
    yield ["arm", "metric", "step", *ESTIMATE, *gaps, "set", "prompts", "start", "start_low", "start_high"]
    for arm in summary.arms:
        for key, value in arm.metrics.items():
            name = split_key(key)[0]
            gap = astuple(arm.differences[key]) if key in arm.differences else [None] * 5
            start = astuple(arm.start[key])[1:] if key in arm.start else [None] * 3
            prompts = None if key.startswith("train/") else arm.prompts.get(key_in(name, "prompts"))
            yield [arm.name, key, arm.step, *astuple(value), arm.baseline, *gap, name, prompts, *start]


def _runs(summary: Summary) -> Lines:
    keys = sorted(summary.titles, key=lambda key: not _FIRST_IN_RUNS.fullmatch(key))
    counts = [key_in(name, "prompts") for name in (None, *summary.sets)]
    starts = [key for key in keys if not key.startswith("train/")]
    yield ["arm", "seed", "path", "status", "steps", *keys, *counts, *(f"start/{key}" for key in starts)]
    for run in summary.runs:
        figures = [*map(run.metrics.get, keys), *map(run.prompts.get, counts), *map(run.start.get, starts)]
        yield [run.arm, run.seed, run.path, run.status, run.steps, *figures]


def _curves(study: Study) -> Lines:
    yield ["arm", "samples", "metric", "step", *ESTIMATE, "set"]
    kinds = [
        ("training", "metrics", training_titles(study.runs)),
        ("held-out", "evaluations", held_out_titles(study.runs)),
    ]
    for arm in study.arms:
        for samples, log, by_source in kinds:
            for key in (key for titles in by_source.values() for key in titles):
                for step, value in curve([getattr(run, log) for run in arm.counted], key).items():
                    yield [arm.name, samples, key, step, *astuple(value), split_key(key)[0]]


def _controls(summary: Summary) -> Lines:
    parts = ("gain", "control_gain", "beyond")
    figures = [part + end for part in parts for end in ("", "_low", "_high", "_verdict")]
    yield ["arm", "control", "metric", "set", "pairs", *figures, "share_beyond"]
    for found in summary.controls:
        values = [value for part in parts for value in astuple(getattr(found, part))[1:]]
        yield [found.arm, found.control, found.metric, found.set, found.beyond.n, *values, found.share_beyond]


def _write(path: Path, lines: Iterable[list[Any]]) -> None:
    """A spreadsheet would run a text that begins like a formula, unless an apostrophe comes first."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        safe = ([f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v for v in line] for line in lines)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(safe)
