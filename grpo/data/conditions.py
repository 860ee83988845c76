"""The conditions of `data.keep`: a value, a list of values, or a mapping with `min`, `max` and `matches`."""

import math
import re
from typing import Any

FORMS = "a value, a list of values, or a mapping with any of min, max and matches"


def check_conditions(conditions: dict[str, Any] | None) -> dict[str, Any] | None:
    """Raises ValueError."""
    for column, condition in (conditions or {}).items():
        if condition in ([], {}) or (isinstance(condition, list) and any(type(v) in (list, dict) for v in condition)):
            raise ValueError(f"the condition on {column} is {condition!r}. Give {FORMS}")
        if isinstance(condition, dict):
            _check_rules(column, condition)
    return conditions


def _check_rules(column: str, rules: dict[str, Any]) -> None:
    for name, value in rules.items():
        if name not in ("min", "max", "matches"):
            raise ValueError(f"the condition on {column} has the key {name!r}. Give {FORMS}")
        if type(value) not in ((str,) if name == "matches" else (int, float)):
            raise ValueError(f"{column}.{name} must be {'a text' if name == 'matches' else 'a number'}, not {value!r}")
    if not rules.get("min", -math.inf) <= rules.get("max", math.inf):
        raise ValueError(f"{column}.min is above {column}.max, so no row would be kept. Swap them")
    try:
        re.compile(rules.get("matches", ""))
    except re.error as error:
        raise ValueError(f"{column}.matches is not a regular expression: {error}") from error


def meets(cell: Any, condition: Any) -> bool:
    """A number is the same in a CSV file, where it is a text. Raises ValueError if a bound meets what is no number."""
    if not isinstance(condition, dict):
        return any(_same(cell, wanted) for wanted in (condition if isinstance(condition, list) else [condition]))
    if cell is None or ("matches" in condition and not re.search(condition["matches"], _text(cell), re.DOTALL)):
        return False
    if "min" not in condition and "max" not in condition:
        return True
    if (number := _number(cell)) is None:
        raise ValueError("is not a number, so min and max cannot be applied to it")
    return condition.get("min", -math.inf) <= number <= condition.get("max", math.inf)


def _same(cell: Any, wanted: Any) -> bool:
    if cell is None or wanted is None:
        return cell is wanted
    if isinstance(wanted, bool):
        return str(cell).strip().casefold() == str(wanted).casefold()
    return str(cell).strip() == wanted.strip() if isinstance(wanted, str) else _number(cell) == wanted


def _number(cell: Any) -> float | None:
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None


def _text(cell: Any) -> str:
    """Of chat messages, what they say."""
    if isinstance(cell, list):
        return "\n".join(str(item.get("content") if isinstance(item, dict) else item) for item in cell)
    return str(cell)
