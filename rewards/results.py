"""Reading what a reward returned."""

import json
import math
import reprlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

from rewards.records import Outcome

LARGEST = 1e18  # squares of rewards must stay finite in float32
MAX_TEXTS = 16  # of one reward for one sample
MAX_NAME_LENGTH = 100
MAX_TEXT_LENGTH = 10_000  # more than is kept, so that secrets are removed before the final cut


def listed(value: Any) -> list[Any] | None:
    """The items of a list, a tuple, an array or a tensor."""
    if isinstance(value, list | tuple):
        return list(value)
    return value.tolist() if getattr(value, "ndim", 0) > 0 else None


def _number(value: Any) -> float | None:
    if not hasattr(value, "__float__") or isinstance(value, str | bytes) or getattr(value, "ndim", 0) > 0:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):  # a complex number, a symbol, a vast integer
        return None
    return number if math.isfinite(number) and abs(number) <= LARGEST else None


def _text(value: Any) -> str | None:
    """A text, or as JSON a list or a mapping that holds one."""

    def has_text(item: Any) -> bool:
        inner = item.values() if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else ()
        return isinstance(item, str) or any(map(has_text, inner))

    try:
        if not has_text(value):
            return None
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    except (RecursionError, ValueError):  # it holds itself
        return None
    return text[:MAX_TEXT_LENGTH].encode(errors="replace").decode()


def _wrong(result: Any, expected: str) -> Outcome:
    return Outcome(failure="value", detail=f"It returned {reprlib.repr(result)}, and must return {expected}.")


def read_result(result: Any, logged: Mapping[str, Any] | None = None) -> Outcome:
    """A number, None, or a mapping with one of those as `score`. Its other numbers and its texts are kept too."""
    value, others = result, dict(logged or {})
    if isinstance(result, Mapping) and (key := next((k for k in ("score", "reward") if k in result), None)):
        value, others = result[key], others | {name: item for name, item in result.items() if name != key}
    if value is not None and _number(value) is None:
        return _wrong(result, 'a finite number, None, or {"score": number, ...}')
    extras = {str(name): number for name, item in others.items() if (number := _number(item)) is not None}
    texts = ((str(name)[:MAX_NAME_LENGTH], text) for name, item in others.items() if (text := _text(item)))
    return Outcome(_number(value), extras, texts=dict(islice(texts, MAX_TEXTS)))


def read_results(results: Any, count: int, logged: Mapping[str, Any]) -> list[Outcome]:
    """A batch's results. A logged value is one for the batch, or a list with one for each sample."""
    items = listed(results)
    if items is None or len(items) != count:
        return [_wrong(results, f"a list of {count}, with one result for each completion")] * count
    lists = {name: values for name, value in logged.items() if len(values := listed(value) or []) == count}
    return [
        read_result(item, {**logged, **{name: values[i] for name, values in lists.items()}})
        for i, item in enumerate(items)
    ]
