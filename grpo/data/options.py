"""Finds the options of a multiple-choice question in a table's columns, and writes them with their letters."""

import re
from collections.abc import Mapping
from string import ascii_uppercase, digits
from typing import Any, NamedTuple

from grpo.data.columns import FieldPath, parse_cell, value_at
from grpo.data.tables import Table

PLACEHOLDERS = ("choices", "options")  # in a template, either stands for them
_ALL = re.compile(r"(?:answer[ _-]?)?(?:choices|options)|endings|answers", re.IGNORECASE)
_ONE = re.compile(r"(?:(option|choice|op|answer)[ _-]?|(?=[a-j]))([a-j]|\d)", re.IGNORECASE)
_LABEL = r"\(?{} ?[.):、．]\s*"


class Options(NamedTuple):
    """Where a table has them: all in one cell, or each in its own."""

    fields: tuple[FieldPath, ...] = ()
    is_choice: bool = False  # whether the reward asks for a letter

    @property
    def columns(self) -> list[str]:
        return [field[0] for field in self.fields]

    def labelled(self, cells: Mapping[str, Any]) -> dict[str, str]:
        """A row's options, by the labels that the data gives them, or else by their letters."""
        found = [value_at(cells, field) for field in self.fields]
        cell = found if len(found) != 1 else parse_cell(found[0]) if isinstance(found[0], str) else found[0]
        if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
            names = (("text", "value"), ("label", "key"))
            cell = {name: [item.get(name, item.get(other)) for item in cell] for name, other in names}
        if isinstance(cell, dict) and isinstance(cell.get("text"), list):  # as in ARC
            labels = cell.get("label") or [None]
            cell = dict(zip(labels, cell["text"], strict=False)) if all(labels) else cell["text"]
        if isinstance(cell, dict) and all(re.fullmatch(r"[A-Za-z]|\d\d?", str(label)) for label in cell):
            return {str(label): str(text) for label, text in cell.items() if text is not None}
        pairs = zip(ascii_uppercase, cell if isinstance(cell, list) else [], strict=False)
        return {letter: str(text) for letter, text in pairs if text is not None}

    def letters(self, cells: Mapping[str, Any]) -> dict[str, str]:
        """The letter for each label. It differs where the data counts in numbers."""
        labels = self.labelled(cells)
        return {
            label: label.upper() if label.isalpha() else n for label, n in zip(labels, ascii_uppercase, strict=False)
        }

    def written(self, cells: Mapping[str, Any]) -> str | None:
        """A line for each, as in `A. granite`. A cell that is such a text already stays as it is."""
        texts = dict(zip(self.letters(cells).values(), self.labelled(cells).values(), strict=False))
        own = {letter: re.match(_LABEL.format(letter), text, re.IGNORECASE) for letter, text in texts.items()}
        if len(texts) > 1:
            starts = {letter: found.end() for letter, found in own.items() if found and all(own.values())}
            return "\n".join(f"{letter}. {texts[letter][starts.get(letter, 0) :]}" for letter in sorted(texts))
        cell = value_at(cells, self.fields[0])
        return cell if isinstance(cell, str) and has_letters(cell) else None


def has_letters(text: str) -> bool:
    """Whether a text lists options."""
    return any(
        re.search(rf"(?s)(?<!\w){_LABEL.format(a)}\S.*(?<!\w){_LABEL.format(b)}\S", text) for a, b in ("AB", "ab")
    )


def lists(text: str, written: str) -> bool:
    """Whether a text has each of the written options after its own letter."""
    options = re.findall(r"(?m)^([A-Z])\. (.*)", written)
    labelled = (
        rf"(?i)(?<![a-z]){_LABEL.format(letter)}{re.escape(option.strip())}(?!\w| is )" for letter, option in options
    )
    return written in text or (bool(options) and all(re.search(pattern, text) for pattern in labelled))


def find_options(table: Table, prompt: FieldPath | None, answer: FieldPath | None, is_choice: bool) -> Options:
    """Unless a reward says that it `is_choice`, the golds must show that, as columns `a` and `b` may be anything."""
    first, outer = table.rows[0][1], (prompt or ())[:-1]  # ARC's own files have them beside `question.stem`
    holders = dict.fromkeys([outer, (), *((name,) for name, cell in first.items() if isinstance(cell, dict))])
    keys = ((*holder, key) for holder in holders for key in (value_at(first, holder) if holder else table.columns))
    whole = [field for field in keys if _ALL.fullmatch(field[-1]) and field != answer]
    runs: dict[str, dict[str, str]] = {}  # by what the columns' names start with
    for name in table.columns:
        if found := _ONE.fullmatch(name):
            runs.setdefault((found[1] or "").casefold(), {})[found[2].upper()] = name
    start, run = max(runs.items(), key=lambda each: len(each[1]), default=("", {}))
    is_run = len(run) > 1 and any(row.startswith("".join(sorted(run))) for row in (ascii_uppercase, digits, digits[1:]))
    whole = [field for field in whole if is_choice or field[-1].casefold() != "answers"]  # or they are all right
    options = Options((whole[0],) if whole else tuple((run[key],) for key in sorted(run) if is_run), is_choice)

    def names_one(cells: Mapping[str, Any]) -> bool:
        gold, given = str(value_at(cells, answer)).strip("(). "), options.labelled(cells)
        others = [*given.values(), *map(str, range(len(given) + 1))] if (whole or start) and given else []
        return gold.upper() in options.letters(cells).values() or gold in others

    sample = [cells for _, cells in table.rows[:100]]
    return (
        options
        if options.fields and (is_choice or 2 * sum(map(names_one, sample)) > len(sample))
        else Options((), is_choice)
    )
