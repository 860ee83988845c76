"""Numbers in the answer's column that a file does not hold as they were meant."""

import re
from typing import Any

import numpy

from grpo.data.tables import Table
from grpo.errors import InputError

_NARROW = {"float": numpy.float32, "halffloat": numpy.float16}  # by Arrow's names
_GROUP = r"[. \xa0\u202f]"
_WITH_COMMA = re.compile(
    rf"(?P<before>[-+−$€£\s]*)(?P<number>(?:[1-9]\d{{0,2}}(?:{_GROUP}\d{{3}})+|\d+)(?:,\d+)?)"
    r"(?P<after>(?:[eE][-+]?\d+)?[^\d,]*)"
)


def narrow_type(schema: Any, column: str) -> Any:
    """The column's Arrow type, if it holds floats of fewer than 64 bits."""
    kind = schema.field(column).type if schema is not None and column in schema.names else None
    return kind if "float" in str(kind) else None


def shortest(value: Any, kind: Any) -> Any:
    """A float32 of 0.1 is 0.10000000149 in Python. The shortest decimal that gives it is what was written."""
    if isinstance(value, dict):
        return {key: shortest(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [shortest(item, kind.value_type) for item in value]
    narrow = _NARROW.get(str(getattr(kind, "value_type", kind)))
    return float(str(narrow(value))) if narrow and isinstance(value, float) and not value.is_integer() else value


def with_decimal_point(answer: Any) -> Any:
    """`1.234,5` becomes `1234.5`. What is not one such number, with at most a unit, stays."""
    if not (match := isinstance(answer, str) and _WITH_COMMA.fullmatch(answer)):
        return answer
    return match["before"] + re.sub(_GROUP, "", match["number"]).replace(",", ".") + match["after"]


def refuse_unclear_commas(table: Table, column: str) -> None:
    """Spreadsheets write semicolons between cells where the comma is the decimal mark."""
    for number, cells in table.rows if table.delimiter == ";" else []:
        if "," in (answer := cells.get(column) or "") and (decimal := with_decimal_point(answer)) != answer:
            raise InputError(
                f"{table.name}, line {number}: the answer {answer!r} may have a decimal comma, as the file has "
                f"semicolons. Set data.decimal_comma to true if it is {decimal.strip()}, or to false if commas "
                "separate thousands or values."
            )
