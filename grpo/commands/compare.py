"""`grpo compare`: the paired difference between two files of `grpo eval --out`."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo.config.data import Source
from grpo.data.overlap import RESULT_COLUMNS
from grpo.data.tables import read_file
from grpo.errors import InputError, logger
from grpo.intervals import mean_rate, paired
from grpo.runs.terminal import printable
from rewards.records import find_column

Row = dict[str, Any]
SHOWN, WIDTH = 3, 300  # prompts of each kind, and characters of a text


class Comparison:
    def __init__(self, a: Path, b: Path) -> None:
        self.paths, first, second = (a, b), _read(a), _read(b)
        for path, ours, other, theirs in ((a, first, b, second), (b, second, a, first)):
            if only := [row for key, row in ours.items() if key not in theirs]:
                raise InputError(
                    f"The files hold different prompts: {len(only):,} of the {len(ours):,} rows of {path} are not in "
                    f"{other} with the same columns, such as {_prompt(only[0])!r}. Evaluate both models on the same "
                    "data.eval, with the same eval.max_prompts."
                )
        pairs = ((first[key], second[key]) for key in first)
        self.pairs = [pair for pair in pairs if all(row["pass_rate"] is not None for row in pair)]
        self.rates = [[pair[side]["pass_rate"] for pair in self.pairs] for side in (0, 1)]
        if not (interval := paired(*self.rates)):
            raise InputError("No prompt has a pass_rate in both files. Evaluate with eval.pass_reward set.")
        self.interval = interval
        if left_out := len(first) - len(self.pairs):
            logger.warning(f"{left_out:,} prompts are left out, as they have no pass_rate in one of the files.")

    def lines(self) -> list[str]:
        lines = []
        for name, path, rates in zip("AB", self.paths, self.rates, strict=True):
            own = mean_rate(rates)
            lines.append(f"{name}: pass@1 {fmean(rates):.1%} (95% interval {own.low:.1%} to {own.high:.1%}) in {path}")
        lines.append(f"B minus A, on {self.interval.prompts:,} prompts: {self.interval.in_points()}.")
        for title, sign in (("Won", 1), ("Lost", -1)):
            gaps = [(sign * (b["pass_rate"] - a["pass_rate"]), a, b) for a, b in self.pairs]
            changed = sorted((each for each in gaps if each[0] > 0), key=lambda each: -each[0])
            lines += ["", f"{title} by B: {len(changed):,} prompt{'s' * (len(changed) != 1)}"]
            for _, a, b in changed[:SHOWN]:
                lines += [f"  {_prompt(a)}", _sample("A", a, passed=sign < 0), _sample("B", b, passed=sign > 0)]
        return list(map(printable, lines))


def _read(path: Path) -> dict[tuple[str, int], Row]:
    """A row is known by all its own columns, and by how many like it came before, so the order plays no part."""
    rows, seen = {}, Counter[str]()
    table = read_file(path.absolute(), Source(path=str(path)), list(RESULT_COLUMNS))
    for number, cells in table.rows:
        row = dict.fromkeys(RESULT_COLUMNS) | cells
        rate, samples = row["pass_rate"], row["samples"]
        is_rate = "pass_rate" in table.columns and (rate is None or (type(rate) in (int, float) and 0 <= rate <= 1))
        if not (is_rate and isinstance(samples, list) and all(isinstance(sample, dict) for sample in samples)):
            raise InputError(
                f"{path}, {table.unit} {number} has no `pass_rate` between 0 and 1 with its `samples`. Give a file "
                "that `grpo eval --out` has written."
            )
        own = {name: cell for name, cell in row.items() if name not in RESULT_COLUMNS and cell is not None}
        key = json.dumps({name: _text(cell) for name, cell in own.items()}, sort_keys=True)
        rows[key, seen[key]] = row
        seen[key] += 1
    return rows


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, default=str, ensure_ascii=False, sort_keys=True)


def _prompt(row: Row) -> str:
    """The file does not say which column is the prompt. Without a usual name, the longest stands for it."""
    own = [name for name in row if name not in RESULT_COLUMNS]
    usual = filter(None, (find_column(name, own) for name in ("prompt", "question", "problem", "messages")))
    cell = row.get(next(usual, None) or max(own, key=lambda name: len(_text(row[name])), default=""))
    if isinstance(cell, list):
        cell = next((m.get("content") for m in reversed(cell) if isinstance(m, dict) and m.get("role") == "user"), cell)
    return _shortened(_text(cell))


def _sample(name: str, row: Row, passed: bool) -> str:
    """One that shows the difference."""
    samples = row["samples"] or [{}]
    sample = next((sample for sample in samples if sample.get("passed") == passed), samples[0])
    return f"    {name}, {row['pass_rate']:.0%} passed: {_shortened(_text(sample.get('completion', '')))}"


def _shortened(text: str) -> str:
    """The answer is at a text's end, so its middle goes."""
    text = " ⏎ ".join(text.splitlines())
    return text if len(text) <= WIDTH else f"{text[: WIDTH // 2]} … {text[-WIDTH // 2 :]}"
