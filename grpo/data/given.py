"""Rows that are passed from Python: a `datasets.Dataset`, or a list of mappings."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grpo.data.settings import Source
from grpo.data.tables import MAX_DEPTH, Row, Table, make_table, too_deep
from grpo.errors import InputError


def check_given(rows: Any, argument: str) -> None:
    """By what it can do, so that `datasets` need not be imported."""
    if isinstance(rows, Sequence) and not isinstance(rows, str | bytes):
        return
    if isinstance(rows, Mapping):
        fix = f"Choose one of its splits ({', '.join(map(str, rows))}), or for columns use Dataset.from_dict."
    elif hasattr(rows, "with_format") and hasattr(rows, "num_rows"):
        return
    elif hasattr(rows, "iloc"):
        fix = 'For a DataFrame, pass frame.to_dict("records").'
    elif hasattr(rows, "__iter__") and not isinstance(rows, str | bytes):
        fix = "A stream has no length and cannot be resumed, so make a list of its rows."
    else:
        fix = "A file's path goes into the config, as data.train or data.eval."
    raise InputError(f"{argument} must be a datasets.Dataset or a list of rows, and is a {type(rows).__name__}. {fix}")


def read_given(source: Source, held_out: bool) -> Table:
    argument = "eval_data" if held_out else "data"
    if source.rows is None:
        raise InputError(
            f"data.{'eval' if held_out else 'train'}: these rows came from Python, and are not saved. Pass them "
            f"again as {argument}=, or name a file here."
        )
    name = f"{argument}[{source.label!r}]" if source.label != "data" else argument
    schema = getattr(getattr(source.rows, "data", None), "schema", None)
    is_own = hasattr(source.rows, "with_format") and source.rows.format["type"] == "custom"
    return make_table(name, "row", _rows(name, source.rows), schema=None if is_own else schema)


def _rows(name: str, rows: Any) -> Iterator[Row]:
    if hasattr(rows, "with_format") and rows.format["type"] != "custom":  # which is the user's own transform
        rows = rows.with_format(None)
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
            raise InputError(f'{name}, row {number} is {reprlib.repr(row)}. Write each row as {{"prompt": ...}}.')
        yield number, _plain(row, f"{name}, row {number}")


def _plain(value: Any, where: str, depth: int = 0) -> Any:
    """A copy, as a file would hold it: arrays and tuples are lists, and numpy's numbers are Python's."""
    if depth > MAX_DEPTH:
        raise too_deep(where)
    if isinstance(value, Mapping):
        return {key: _plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where, depth + 1) for item in value]
    if str(getattr(value, "dtype", "")) in ("float16", "float32"):
        value = value.astype(str).astype(float)  # or 0.1 would be 0.10000000149
    return _plain(value.tolist(), where, depth + 1) if hasattr(value, "tolist") else value
