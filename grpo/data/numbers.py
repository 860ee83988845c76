"""Reads golds that are numbers as they were meant: without float32's rounding, and with a decimal point."""

import re
from typing import Any

import numpy

from grpo.data.tables import Table
from grpo.errors import InputError

_NARROW_FLOATS = {"float": numpy.float32, "halffloat": numpy.float16}  # by Arrow's names
_THOUSANDS = r"[. \xa0\u202f]"
_WITH_COMMA = re.compile(
    rf"(?P<before>[-+−$€£\s]*)(?P<number>(?:[1-9]\d{{0,2}}(?:{_THOUSANDS}\d{{3}})+|\d+)(?:,\d+)?)"
    r"(?P<after>(?:[eE][-+]?\d+)?[^\d,]*)"
)


def narrow_float_type(schema: Any, column: str) -> Any:
    """The column's Arrow type, if it holds floats of fewer than 64 bits."""
    kind = schema.field(column).type if schema is not None and column in schema.names else None
    return kind if "float" in str(kind) else None


def shortest_decimal(value: Any, kind: Any) -> Any:
    """A float32 of 0.1 is 0.10000000149 in Python. The shortest decimal that gives it is what was written."""
    if isinstance(value, dict):
        return {key: shortest_decimal(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [shortest_decimal(item, kind.value_type) for item in value]
    narrow = _NARROW_FLOATS.get(str(getattr(kind, "value_type", kind)))
    return float(str(narrow(value))) if narrow and isinstance(value, float) and not value.is_integer() else value


def with_decimal_point(answer: Any) -> Any:
    """`1.234,5` becomes `1234.5`. Anything but a single such number, perhaps with a unit, is left unchanged."""
    if not (match := isinstance(answer, str) and _WITH_COMMA.fullmatch(answer)):
        return answer
    return match["before"] + re.sub(_THOUSANDS, "", match["number"]).replace(",", ".") + match["after"]


def refuse_unclear_commas(table: Table, column: str) -> None:
    """The column is read as a whole. `1,2` is a list if others there are, or if the file is no spreadsheet's.

    Semicolons between cells suggest decimal commas even in `1,250`, as spreadsheets write them in such locales.
    """
    golds = [(number, gold) for number, cells in table.rows if isinstance(gold := cells.get(column), str)]
    unclear = [(number, gold) for number, gold in golds if "," in gold and with_decimal_point(gold) != gold]
    if table.delimiter != ";":
        has_lists = not table.delimiter or any(
            re.search(r"\d,-\d|\d,\d\d?,\d|[(\[]-?\d+,\d", gold) for _, gold in golds
        )
        other = r"\D*[1-9]\d{0,2},\d{3}(?!\d)" + has_lists * r"|\D*(?:[1-9]\d*,(?:[1-9]\d*|0)|0,\d)\D*$"
        unclear = [(number, gold) for number, gold in unclear if not re.match(other, gold)]
    for number, gold in unclear[:1]:
        raise InputError(
            f"{table.name}, {table.unit} {number}: the answer {gold!r} may have a decimal comma. Set "
            f"data.decimal_comma to true if it is {with_decimal_point(gold).strip()}, or to false if commas "
            "separate thousands or values."
        )
