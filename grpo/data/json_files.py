"""Reading JSONL and JSON. Each value keeps its own type, where `datasets` would force one on its column."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, pairwise
from typing import IO, Any

from grpo.data.tables import MAX_COLUMNS, MAX_ROW_SIZE, Table, bounded_lines, make_table, too_deep
from grpo.errors import InputError
from rewards.records import find_column

MAX_VALUES = 4 * 10**6  # in a row of a file that is parsed whole, counted by its commas and brackets
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_json(name: str, file: IO[str], by_line: bool, expected: Collection[str], split: str) -> Table:
    """`expected` are columns by which a row can be told from an object that holds the rows."""
    by_line &= not re.match(r"\s*(\[\s*\{|\{\s*\n)", file.read(4096))
    file.seek(0)
    if by_line:
        lines = enumerate(bounded_lines(file, name), start=1)
        return make_table(name, "line", (row for n, line in lines for row in _values(name, line.rstrip("\n"), n)))
    _refuse_huge_rows(name, text := file.read(), expected)
    values = list(_values(name, text, 1))
    if len(values) == 1 and (records := _unwrap(name, values[0][1], expected, split)) is not None:
        return make_table(name, "row", enumerate(records, start=1))
    return make_table(name, "line", values)


def _refuse_huge_rows(name: str, text: str, expected: Collection[str]) -> None:
    """The parser cannot be stopped, so rows are first told apart by the key of a column, which each of them has."""
    key = re.search(rf'"({"|".join(map(re.escape, expected))})"\s*:', text[:MAX_ROW_SIZE], re.IGNORECASE)
    starts = (found.start() for found in re.finditer(re.escape(key[0]), text)) if key else ()
    for start, end in pairwise(chain([0], starts, [len(text)])):
        if end - start > MAX_VALUES and sum(text.count(mark, start, end) for mark in ",[{") > MAX_VALUES:
            where = f"{name}, line " + str(text.count("\n", 0, start) + 1)
            raise InputError(f"{where}: the row is over the limit of {MAX_VALUES:,} values. Shorten or remove it.")


def _values(name: str, text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line on which it starts."""
    line, counted, end = first_line, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}: not JSON ({error.msg}, at column {error.colno})"
            raise InputError(f"{name}, {place}. Mend or remove that row.") from error
        except ValueError as error:
            raise InputError(f"{name}, line {line}: {error}. Mend or remove that row.") from error
        except RecursionError:
            raise too_deep(f"{name}, line {line}") from None
        yield line, value


def _unwrap(name: str, value: Any, expected: Collection[str], split: str) -> list[Any] | None:
    """The rows in a file's only value. None if that is itself a row."""
    if not isinstance(value, dict) or len(value) > MAX_COLUMNS:
        return value if isinstance(value, list) else None
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    holds_rows = any(find_column(n, list(value[key][0])[:MAX_COLUMNS]) for key in lists for n in expected)
    if holds_rows or not (known := [column for n in expected if (column := find_column(n, value))]):
        if len(lists) > 1 and split not in lists:
            raise InputError(f"{name} holds several lists. Set the source's split to one of: {', '.join(lists)}.")
        return value[split if split in lists else lists[0]] if lists else None
    # By column, as datasets' to_dict and pandas' to_json write it.
    if all(isinstance(column, dict) for column in value.values()):
        return [{n: column.get(key) for n, column in value.items()} for key in value[known[0]]]
    by_column = all(isinstance(column, list) and len(column) == len(value[known[0]]) for column in value.values())
    if by_column and not any(isinstance(item, dict) for item in value[known[0]]):  # those are one row's messages
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    return None
