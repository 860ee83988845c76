"""Rows as they were written, and the limits on them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from grpo.errors import InputError

MAX_ROW_SIZE = 16 * 2**20  # characters
MAX_DEPTH = 64
MAX_COLUMNS = 1000

Row = tuple[int, dict[str, Any]]  # its number, from 1, and its cells


@dataclass(frozen=True)
class Table:
    """One file, hub split or generated task."""

    name: str
    unit: str  # what a row's number counts: line or row
    rows: list[Row]
    columns: tuple[str, ...]  # a row may leave some out
    delimiter: str  # of a CSV file
    schema: Any  # of Arrow data


def make_table(name: str, unit: str, rows: Iterable[Row], delimiter: str = "", schema: Any = None) -> Table:
    """Stops at the first row that breaks a limit."""
    columns: dict[str, str] = {}
    kept = []
    for number, cells in rows:
        _check_row(cells, where := f"{name}, {unit} {number}")
        # One text for each column's name, in place of one in each row.
        kept.append((number, {columns.setdefault(key, key): value for key, value in cells.items()}))
        if len(columns) > MAX_COLUMNS:
            raise InputError(f"{where}: over the limit of {MAX_COLUMNS:,} columns. Nest some under one key.")
    if not kept:
        raise InputError(f"{name} has no rows.")
    return Table(name, unit, kept, tuple(columns), delimiter, schema)


def bounded_lines(file: IO[str], name: str) -> Iterator[str]:
    """Never holds more of a line than a row may have."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), start=1):
        if len(line) > MAX_ROW_SIZE:
            raise too_large(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")  # a byte-order mark in the middle is where two files were joined


def too_large(where: str) -> InputError:
    return InputError(f"{where}: the row is over the limit of {MAX_ROW_SIZE:,} characters. Shorten or remove it.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def _check_row(cells: Any, where: str) -> None:
    if not isinstance(cells, dict):
        raise InputError(f'{where}: not an object. Write it as {{"prompt": ...}}.')
    size, level = 0, [*cells, *cells.values()]
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            size += len(value) if isinstance(value, (str, bytes)) else 1
            if isinstance(value, (dict, list)):
                inner += [*value, *value.values()] if isinstance(value, dict) else value
        if size + len(inner) > MAX_ROW_SIZE:
            raise too_large(where)
        if not (level := inner):
            return
    raise too_deep(where)
