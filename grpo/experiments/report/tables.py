"""A summary as tables and sentences: for the terminal, for the page, and as CSV files."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from grpo.experiments.report.frontier import REWARD, Comparison, Frontier
from grpo.experiments.report.statistics import Difference, Estimate
from grpo.experiments.report.study import Study
from grpo.experiments.report.summary import ArmSummary, BeyondControl, Summary, curve, curve_kinds
from grpo.runs.logs import key_in, split_key
from grpo.runs.terminal import columns, printable
from rewards.controls import SHUFFLED

TERMINAL_COLUMNS = 4
MOST_DECIMALS = 8
ROUNDING = 1e-6  # two values at step 0 that are this close count as the same
ESTIMATE_COLUMNS = ["n", "mean", "low", "high"]
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_FIRST_IN_RUNS_CSV = re.compile(r"pass@\d+|(train/)?(reward/mean|kl/\w+|entropy|diversity|length/mean)")
CsvLines = Iterator[list[Any]]  # the header, and then the rows


@dataclass(frozen=True)
class Row:
    kind: str  # start (before training, or at the fork), arm, or gap (the arm minus its baseline)
    label: str
    values: dict[str, Estimate] | dict[str, Difference]
    seeds: str = ""
    prompts: str = ""


@dataclass(frozen=True)
class Table:
    """The results on one evaluation set, or on all sets together."""

    heading: str | None
    titles: dict[str, str]
    rows: list[Row]


def tables(summary: Summary) -> list[Table]:
    return [_table(summary, name) for name in (None, *summary.sets)]


def _table(summary: Summary, name: str | None) -> Table:
    titles = {key: summary.titles[split_key(key)[1]] for key in summary.titles if split_key(key)[0] == name}
    count = key_in(name, "prompts")
    started = [arm for arm in summary.arms if _starts(arm)]
    is_shared = all(_start_alike(started[0], arm, [*titles], count) for arm in started)
    rows: list[Row] = []
    for arm in summary.arms:
        prompts, prefix = str(arm.prompts.get(count, "-")), "" if is_shared else f"{arm.name}, "
        own = [Row("start", prefix + when, found, str(len(arm.seeds)), prompts) for when, found in _starts(arm).items()]
        if not is_shared:
            rows += own
        elif own and arm is started[0]:
            rows = own + rows
        label = f"{arm.name} (control)" if arm.control else arm.name
        rows.append(Row("arm", label, arm.metrics, _seeds(summary, arm), prompts))
        if arm.differences:
            rows.append(Row("gap", f"minus {arm.baseline}", arm.differences))
    heading = "All evaluation sets together" if name is None else f"Evaluation set {name}"
    return Table(heading if summary.sets else None, titles, rows)


def _starts(arm: ArmSummary) -> dict[str, dict[str, Estimate]]:
    """The figures from before the arm's own training, by the label of their row."""
    found = {
        "before the warm-up": arm.before_warm_up,
        "after the warm-up" if arm.before_warm_up else "before training": arm.start,
        f"at the fork, step {arm.fork_at}": arm.at_fork,
    }
    return {when: values for when, values in found.items() if values}


def _start_alike(a: ArmSummary, b: ArmSummary, keys: Sequence[str], count: str) -> bool:
    def alike(ours: Estimate | None, theirs: Estimate | None) -> bool:
        if ours is None or theirs is None:
            return ours is theirs
        return abs(ours.mean - theirs.mean) <= ROUNDING and abs(ours.margin - theirs.margin) <= ROUNDING

    is_same_test = a.seeds == b.seeds and a.prompts.get(count) == b.prompts.get(count)
    pairs = [
        (ours.get(key), theirs.get(key))
        for ours, theirs in ((a.before_warm_up, b.before_warm_up), (a.start, b.start), (a.at_fork, b.at_fork))
        for key in keys
    ]
    return is_same_test and a.fork_at == b.fork_at and all(alike(*pair) for pair in pairs)


def _seeds(summary: Summary, arm: ArmSummary) -> str:
    runs = [run for run in summary.runs if run.arm == arm.name]
    failed = sum(run.status == "failed" for run in runs)
    parts = [f"{len(arm.seeds)} of {len(runs)}" if len(arm.seeds) < len(runs) else str(len(runs))]
    if failed:
        parts.append(f"{failed} failed")
    if arm.provisional and arm.metrics:
        parts.append(f"at step {arm.step}")
    return ", ".join(parts)


def cell(summary: Summary, key: str, value: Estimate | None) -> str:
    """Formats a value with as many decimals as give the largest mean in its column three digits."""
    if value is None:
        return "-"
    column = [values[key] for arm in summary.arms for values in (arm.metrics, *_starts(arm).values()) if key in values]
    largest = max(abs(found.mean) for found in column)
    return format_estimate(value, min(max(2 - math.floor(math.log10(largest)), 0), MOST_DECIMALS) if largest else 3)


def format_estimate(value: Estimate, decimals: int) -> str:
    """A difference has a sign, and gets more decimals if it would otherwise read as none. Zero has no sign."""
    is_gap, size = isinstance(value, Difference), max(abs(value.mean), value.margin)
    if is_gap and size and not round(size, decimals):
        decimals = 1 - math.floor(math.log10(size))
    form = f".{decimals}f" if decimals <= MOST_DECIMALS else ".1e"
    mean = f"{value.mean:z{form}}"
    sign = "+" if is_gap and float(mean) > 0 else ""
    return sign + mean + ("" if value.high is None else f" ± {value.margin:z{form}}")


def share(found: BeyondControl) -> str:
    return "-" if found.share_beyond is None else f"{found.share_beyond:z.0%}"


def verdicts(summary: Summary) -> Iterator[str]:
    for arm in summary.arms:
        for name in (None, *summary.sets):
            found = defaultdict(list)
            for key, gap in arm.differences.items():
                source, pooled_key = split_key(key)
                if source == name:
                    found[gap.verdict].append(summary.titles[pooled_key])
            if parts := [f"{verdict.capitalize()}: {', '.join(found[verdict])}" for verdict in sorted(found)]:
                yield f"{arm.name} against {arm.baseline}{f' on {name}' if name else ''}. {'. '.join(parts)}."


def gains_since(summary: Summary) -> str:
    return "the fork" if any(arm.fork_at for arm in summary.arms) else "step 0"


def control_sentences(summary: Summary) -> Iterator[str]:
    for found in summary.controls:
        gain, theirs, beyond = (cell(summary, found.metric, v) for v in (found.gain, found.control_gain, found.beyond))
        part = "" if found.share_beyond is None else f", or {share(found)} of the gain"
        yield (
            f"In {summary.titles[found.metric]}, {found.arm} gained {gain} and the control {found.control} {theirs}. "
            f"Beyond the control that is {beyond} ({found.beyond.verdict}){part}."
        )


def frontier_rows(summary: Summary, frontier: Frontier) -> list[list[str]]:
    """The comparisons at equal KL, under a header. It is empty if there are none."""
    rows = [
        [
            f"{comparison.placement} minus {comparison.against}",
            f"{at.kl:.3g}",
            str(at.difference.n),
            cell(summary, REWARD, at.difference),
            at.difference.verdict,
            f"{sum(gap > 0 for gap in at.by_seed.values())} of {at.difference.n}",
        ]
        for comparison in frontier.comparisons
        for at in comparison.at
    ]
    return [["placements", "at a KL of", "seeds", "reward", "verdict", "seeds above 0"], *rows] if rows else []


def frontier_sentences(frontier: Frontier) -> Iterator[str]:
    for comparison in frontier.comparisons:
        yield f"{comparison.placement} against {comparison.against}: {_conclusion(frontier, comparison)}"


def _conclusion(frontier: Frontier, comparison: Comparison) -> str:
    if not comparison.overlap:
        by_name = {placement.name: placement.points for placement in frontier.placements}
        ours, theirs = (
            _span(by_name[name][0].kl.mean, by_name[name][-1].kl.mean)
            for name in (comparison.placement, comparison.against)
        )
        return f"their KLs do not overlap ({ours} against {theirs}), so they are not compared. Widen the grid over β."
    where = f"they overlap at a KL of {_span(*comparison.overlap)}"
    if not comparison.at:
        return f"on average {where}, but in no single seed, so they are not compared. Widen the grid over β."
    found = defaultdict(list)
    for at in comparison.at:
        found[at.difference.verdict].append(f"{at.kl:.3g}")
    meanings = {
        "higher": "its reward is higher",
        "lower": "its reward is lower",
        "identical": "their rewards are identical",
        "within noise": "the seeds cannot tell them apart",
        "too few seeds to tell": "there are too few seeds to tell them apart",
    }
    return f"{where}. " + " ".join(f"At {', '.join(kls)}, {meanings[verdict]}." for verdict, kls in found.items())


def _span(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in (low, high)))


def for_terminal(summary: Summary) -> list[str]:
    lines = []
    for table in tables(summary):
        keys = list(table.titles)
        lines += [printable(f"{table.heading}:")] if table.heading else []
        for start in range(0, max(len(keys), 1), TERMINAL_COLUMNS):
            part = keys[start : start + TERMINAL_COLUMNS]
            rows = [["arm", "seeds", "prompts", *(table.titles[key] for key in part)]]
            for row in table.rows:
                label = f"  {row.label}" if row.kind == "gap" else row.label
                rows.append([label, row.seeds, row.prompts, *(cell(summary, k, row.values.get(k)) for k in part)])
            lines += [*columns(rows), ""]
    legend = f"Means over seeds, and differences paired by seed, ± a {summary.confidence:.0%} interval."
    sentences = [legend, *verdicts(summary)]
    if summary.controls:
        since = gains_since(summary)
        wrong = ", or on the wrong images" * any(arm.control == SHUFFLED for arm in summary.arms)
        meaning = f"A control is trained on a reward that is blind to the answer{wrong}. "
        meaning += f"A gain is the change since {since}."
        sentences += ["", meaning, *control_sentences(summary)]
    if summary.frontier and summary.frontier.comparisons:
        rows = frontier_rows(summary, summary.frontier)
        sentences += ["", "Held-out reward at equal KL per sequence, interpolated between the values of β:"]
        sentences += [*(columns(rows) if rows else []), *frontier_sentences(summary.frontier)]
    if summary.notes and "" in sentences:
        sentences.append("")
    return lines + [printable(line) for line in (*sentences, *summary.notes)]


def write_csv_files(study: Study, summary: Summary, folder: Path) -> None:
    """Scripts may read columns by position, so a new column must go at the end."""
    _write_csv(folder / "summary.csv", _summary_csv(summary))
    _write_csv(folder / "runs.csv", _runs_csv(summary))
    _write_csv(folder / "curves.csv", _curves_csv(study))
    if summary.controls:
        _write_csv(folder / "controls.csv", _controls_csv(summary))
    else:  # an earlier report may have left one
        (folder / "controls.csv").unlink(missing_ok=True)


def _summary_csv(summary: Summary) -> CsvLines:
    gaps = ["baseline", "pairs", "difference", "difference_low", "difference_high", "verdict"]
    yield ["arm", "metric", "step", *ESTIMATE_COLUMNS, *gaps, "set", "prompts", "start", "start_low", "start_high"]
    for arm in summary.arms:
        for key, value in arm.metrics.items():
            name = split_key(key)[0]
            gap = astuple(arm.differences[key]) if key in arm.differences else [None] * 5
            start = astuple(arm.start[key])[1:] if key in arm.start else [None] * 3
            prompts = None if key.startswith("train/") else arm.prompts.get(key_in(name, "prompts"))
            yield [arm.name, key, arm.step, *astuple(value), arm.baseline, *gap, name, prompts, *start]


def _runs_csv(summary: Summary) -> CsvLines:
    keys = sorted(summary.titles, key=lambda key: not _FIRST_IN_RUNS_CSV.fullmatch(key))
    counts = [key_in(name, "prompts") for name in (None, *summary.sets)]
    starts = [key for key in keys if not key.startswith("train/")]
    yield ["arm", "seed", "path", "status", "steps", *keys, *counts, *(f"start/{key}" for key in starts)]
    for run in summary.runs:
        values = [*map(run.metrics.get, keys), *map(run.prompts.get, counts), *map(run.start.get, starts)]
        yield [run.arm, run.seed, run.path, run.status, run.steps, *values]


def _curves_csv(study: Study) -> CsvLines:
    yield ["arm", "samples", "metric", "step", *ESTIMATE_COLUMNS, "set"]
    kinds = curve_kinds(study.runs)
    for arm in study.arms:
        for samples, log, by_source in kinds:
            for key in (key for titles in by_source.values() for key in titles):
                for step, value in curve([getattr(run, log) for run in arm.counted], key).items():
                    yield [arm.name, samples, key, step, *astuple(value), split_key(key)[0]]


def _controls_csv(summary: Summary) -> CsvLines:
    parts = ("gain", "control_gain", "beyond")
    values = [part + end for part in parts for end in ("", "_low", "_high", "_verdict")]
    yield ["arm", "control", "metric", "set", "pairs", *values, "share_beyond"]
    for found in summary.controls:
        values = [value for part in parts for value in astuple(getattr(found, part))[1:]]
        yield [found.arm, found.control, found.metric, found.set, found.beyond.n, *values, found.share_beyond]


def _write_csv(path: Path, lines: Iterable[list[Any]]) -> None:
    """A spreadsheet would run a text that begins like a formula, unless an apostrophe comes first."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        safe = ([f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v for v in line] for line in lines)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(safe)
