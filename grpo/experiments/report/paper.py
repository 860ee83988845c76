"""The main table and the paragraph on the method, as LaTeX and as Markdown."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from grpo.experiments.report.escaping import latex, markdown, one_line
from grpo.experiments.report.statistics import Difference
from grpo.experiments.report.study import Study
from grpo.experiments.report.summary import Summary
from grpo.experiments.report.tables import Row, Table, cell, tables
from grpo.runs.files import write_text

PAPER_FILES = ("table.tex", "table.md", "method.tex", "method.md")
WRITTEN_BY = "Written by grpo report"  # in a file for a paper, which may be overwritten only if it has this
# In widths of a digit and in lines, at \footnotesize. They fit the article class, whose page is among the smallest.
PAGE_WIDTH, PAGE_HEIGHT = 82, 50
LABEL_WIDTH, TEXT_WIDTH, GAP = 26, 13, 2
MOST_FLOATS = 16  # that LaTeX is asked to hold back at a time
_ABSOLUTE_PATH = re.compile(r"(?<![^=])/[^,=]+")


def without_paths(study: Study) -> Study:
    """An arm may be named after a folder or a file. That is cut to as few last names as still tell the arms apart."""

    def cut(name: str, kept: int) -> str:
        return _ABSOLUTE_PATH.sub(lambda path: "/".join(path[0][1:].split("/")[-kept:]), name)

    names = [arm.name for arm in study.arms]
    depths = range(1, 2 + "".join(names).count("/"))
    kept = next((n for n in depths if len({cut(name, n) for name in names}) == len(names)), None)
    if kept is None:
        return study
    arms = [replace(a, name=cut(a.name, kept), baseline=a.baseline and cut(a.baseline, kept)) for a in study.arms]
    return Study(study.name, arms)


def write_paper_files(summary: Summary, method: str, folder: Path) -> None:
    notice = f"{WRITTEN_BY}, which will overwrite it. Edit a copy."
    write_text(folder / "table.tex", f"% {notice}\n% It needs \\usepackage{{booktabs}}.\n{latex_tables(summary)}")
    write_text(folder / "table.md", f"<!-- {notice} -->\n\n{markdown_tables(summary)}")
    # The names of settings cannot be hyphenated, and would run into the margin.
    write_text(folder / "method.tex", f"% {notice}\n\\begin{{sloppypar}}\n{latex(method)}\n\\end{{sloppypar}}\n")
    write_text(folder / "method.md", f"<!-- {notice} -->\n\n{markdown(method)}\n")


def _caption(summary: Summary, table: Table) -> str:
    found = [value for row in table.rows for value in row.values.values()]
    parts = [f"{table.heading}."] if table.heading else []
    if any(not key.startswith("train/") for key in table.titles):
        parts.append("Results on held-out prompts, at the last evaluation.")
    if any(key.startswith("train/") for key in table.titles):
        parts.append("A training figure is the mean over the last tenth of the steps.")
    if any(value.high is not None for value in found):
        parts.append(f"Means over seeds ± Student's {summary.confidence:.0%} interval.")
    if any(row.kind == "gap" for row in table.rows):
        parts.append("Differences from the baseline are paired by seed.")
    if any(_is_clear(row, key) for row in table.rows for key in table.titles):
        parts.append("Those in bold are beyond noise, with no correction for their number.")
    return " ".join(parts) or "There are no results yet."


def _is_clear(row: Row, key: str) -> bool:
    value = row.values.get(key)
    return isinstance(value, Difference) and value.verdict in ("higher", "lower")


def markdown_tables(summary: Summary) -> str:
    lines = []
    for table in tables(summary):
        rows = [["arm", "seeds", "prompts", *map(markdown, table.titles.values())]]
        rows.append([":--", *["--:"] * (2 + len(table.titles))])
        for row in table.rows:
            figures = {key: cell(summary, key, row.values.get(key)) for key in table.titles}
            marked = [f"**{text}**" if _is_clear(row, key) else text for key, text in figures.items()]
            rows.append([markdown(row.label), row.seeds, row.prompts, *marked])
        lines += [markdown(_caption(summary, table)), "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join(lines)


def latex_tables(summary: Summary) -> str:
    """A table that is too wide for a page goes on below, and one that is too long in another float."""
    lines, count = [], 0
    for table in tables(summary):
        blocks = list(_blocks(summary, table))
        for number, group in enumerate(_groups([height for height, _ in blocks], PAGE_HEIGHT)):
            count += 1
            caption = _caption(summary, table) if number == 0 else f"{table.heading or 'Results'}, continued."
            lines += [r"\begin{table*}[tp]", r"\centering", rf"\caption{{{latex(caption)}}}", r"\smallskip"]
            lines += [r"\footnotesize\setlength{\tabcolsep}{4pt}"]
            lines += ["\n\\par\\medskip\n".join(blocks[index][1] for index in group), r"\end{table*}"]
            lines += [r"\clearpage"] * (count % MOST_FLOATS == 0)
    return "\n".join(lines) + "\n"


def _blocks(summary: Summary, table: Table) -> Iterator[tuple[int, str]]:
    """The table as tabulars that each fit a page, with their heights in lines."""
    labels = ["arm", *(row.label for row in table.rows)]
    label_width = min(LABEL_WIDTH, max(map(_width, labels)))
    columns = [_text_column(["seeds", *(row.seeds for row in table.rows)])]
    columns += [_text_column(["prompts", *(row.prompts for row in table.rows)])]
    columns += [_figure_column(summary, table, key) for key in table.titles]
    # An arm stays with the difference below it.
    starts = [n for n, row in enumerate(table.rows, start=1) if row.kind != "gap"]
    arms = [range(start, end) for start, end in zip(starts, [*starts[1:], len(labels)], strict=True)]
    heights = [sum(math.ceil(1.3 * _width(labels[n]) / LABEL_WIDTH) for n in arm) for arm in arms]
    frame = 5  # lines for the header and the rules
    for across in _groups([width + GAP for width, _ in columns], PAGE_WIDTH - label_width - GAP):
        rows = []
        for n, label in enumerate(labels):
            indent = r"\quad " if n and table.rows[n - 1].kind == "gap" else ""
            cells = [indent + _boxed(label, LABEL_WIDTH - 2 * bool(indent), "t"), *(columns[c][1][n] for c in across)]
            rows.append(" & ".join(cells) + r" \\")
        for down in _groups(heights, PAGE_HEIGHT - frame):
            head = [rf"\begin{{tabular}}{{@{{}}l{'r' * len(across)}@{{}}}}", r"\toprule", rows[0], r"\midrule"]
            lines = [*head, *(rows[n] for index in down for n in arms[index]), r"\bottomrule", r"\end{tabular}"]
            yield frame + sum(heights[index] for index in down), "\n".join(lines)


def _text_column(texts: Sequence[str]) -> tuple[int, list[str]]:
    """Its width and its cells, the first of which is the header."""
    cells = [_boxed(text, TEXT_WIDTH, "t" if n else "b", "left") for n, text in enumerate(texts)]
    return min(TEXT_WIDTH, max(map(_width, texts))), cells


def _figure_column(summary: Summary, table: Table, key: str) -> tuple[int, list[str]]:
    width, cells = _text_column([table.titles[key]])
    for row in table.rows:
        text = cell(summary, key, row.values.get(key))
        signed = re.sub(r"^[+-](?=\d)|±", lambda sign: r"$\pm$" if sign[0] == "±" else f"${sign[0]}$", text)
        cells.append(rf"{{\bfseries\boldmath {signed}}}" if _is_clear(row, key) else signed)
        width = max(width, math.ceil(len(text) * (1.1 if _is_clear(row, key) else 1)))
    return width, cells


def _boxed(text: str, width: int, line: str, ragged: str = "right") -> str:
    """A text that is wider than that is wrapped. Its top or its bottom `line` is level with the row."""
    if _width(text) <= width:
        return latex(text)
    return rf"\parbox[{line}]{{{width / 2:g}em}}{{\ragged{ragged}\strut {latex(text)}\strut}}"


def _width(text: str) -> int:
    """An estimate that errs on the wide side. A character outside ASCII may become its code point."""
    narrow = re.compile(r"[a-ln-vx-z\d ,./_-]")
    return sum(1 if narrow.match(sign) else 2 if sign.isascii() else 11 for sign in one_line(text))


def _groups(sizes: Sequence[int], room: int) -> list[list[int]]:
    """The indices in order, in groups that each fill that room as far as they can."""
    groups: list[list[int]] = []
    for index, size in enumerate(sizes):
        if not groups or size + sum(sizes[other] for other in groups[-1]) > room:
            groups.append([])
        groups[-1].append(index)
    return groups
