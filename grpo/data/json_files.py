"""Reading JSONL and JSON. Each value keeps its own type, where `datasets` would force one on its column."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from grpo.data.tables import Row, Table, bounded_lines, make_table, too_deep
from grpo.errors import InputError
from rewards.records import find_column

_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        seen: set[str] = set()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f"the key {repeated!r} is given twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_json(path: Path, encoding: str, expected: Collection[str], split: str) -> Table:
    """`expected` are columns by which a row can be told from an object that holds the rows."""
    with path.open(encoding=encoding) as file:
        opening = file.read(4096).lstrip()
        file.seek(0)
        if path.suffix.lower() != ".json" and not re.match(r"\[\s*\{|\{\s*\n", opening):
            lines = enumerate(bounded_lines(file, str(path)), start=1)
            return make_table(str(path), "line", (row for n, line in lines for row in _rows(path, line, n)))
        text = file.read()
    values = list(_values(path, text, 1))
    if len(values) == 1 and (records := _unwrap(path, values[0][1], expected, split)) is not None:
        return make_table(str(path), "row", (_row(path, "row", n, r) for n, r in enumerate(records, start=1)))
    return make_table(str(path), "line", (_row(path, "line", line, value) for line, value in values))


def _rows(path: Path, text: str, line: int) -> Iterator[Row]:
    return (_row(path, "line", line, value) for _, value in _values(path, text.rstrip("\n"), line))


def _row(path: Path, unit: str, number: int, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{path}, {unit} {number}: not an object. Write it as {{"prompt": ...}}.')
    return number, value


def _values(path: Path, text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line on which it starts."""
    line, counted, end = first_line, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}: not JSON ({error.msg}, at column {error.colno})"
            raise InputError(f"{path}, {place}. Mend or remove that row.") from error
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}. Mend or remove that row.") from error
        except RecursionError:
            raise too_deep(f"{path}, line {line}") from None
        yield line, value


def _unwrap(path: Path, value: Any, expected: Collection[str], split: str) -> list[Any] | None:
    """The rows in a file's only value. None if that is itself a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    holds_rows = any(find_column(name, value[key][0]) for key in lists for name in expected)
    if holds_rows or not (known := [column for name in expected if (column := find_column(name, value))]):
        if len(lists) > 1 and split not in lists:
            raise InputError(
                f"{path} holds several lists of rows. Set the source's split to one of: {', '.join(lists)}."
            )
        return value[split if split in lists else lists[0]] if lists else None
    # By column, as datasets' to_dict and pandas' to_json write it.
    if all(isinstance(column, dict) for column in value.values()):
        return [{name: column.get(key) for name, column in value.items()} for key in value[known[0]]]
    by_column = all(isinstance(column, list) and len(column) == len(value[known[0]]) for column in value.values())
    if by_column and not any(isinstance(item, dict) for item in value[known[0]]):  # those are one row's messages
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    return None
