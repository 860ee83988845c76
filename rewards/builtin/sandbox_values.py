"""In the sandbox: writes a value as JSON, and reads it back.

The test reads what the program wrote, so reading builds only the classes that are named here. The copy has none of
the program's methods. Whatever is not copied goes to `keep`, and comes back from `fetch`.
"""

import builtins
import collections
import datetime
import importlib
import pathlib
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any


def _by_name(*kinds: type) -> dict[str, Any]:
    return {kind.__name__: kind for kind in kinds}


MAPPINGS = _by_name(collections.Counter, collections.OrderedDict, collections.defaultdict, dict)  # subclasses first
COLLECTIONS = _by_name(list, tuple, set, frozenset, collections.deque, bytearray)
SENT_AS_TEXT = _by_name(complex, Decimal, Fraction, pathlib.PosixPath, pathlib.PurePosixPath)
REDUCED = _by_name(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone, range, slice)
TYPES = _by_name(bool, int, float, str, bytes, type(None)) | MAPPINGS | COLLECTIONS | SENT_AS_TEXT | REDUCED
_classes: dict[tuple[str, ...], Any] = {}  # of errors and named tuples, so that each stays one class


def encode(value: Any, keep: Callable[[Any], Any]) -> Any:
    def each(items: Any) -> list[Any]:
        return [encode(item, keep) for item in items]

    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # decimal digits are limited in number
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, type) and value in TYPES.values():
        return ["type", value.__name__]
    if isinstance(value, type) and issubclass(value, Exception) and value.__module__ != "builtins":
        return ["error", error_names(value)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        _classes.setdefault(names := (type(value).__name__, *value._fields), type(value))
        return ["namedtuple", [names, each(value)]]
    for name, kind in _COPIED:
        if isinstance(value, kind) and name in MAPPINGS:
            return [name, [each(value), each(value.values()), encode(getattr(value, "default_factory", None), keep)]]
        if isinstance(value, kind):
            return [
                name,
                str(value) if name in SENT_AS_TEXT else each(kind.__reduce__(value)[1] if name in REDUCED else value),
            ]
    if parts := _array_parts(value):
        return [parts[0], each(parts[1:])]
    return ["object", keep(value)]


_COPIED = [*(MAPPINGS | COLLECTIONS | SENT_AS_TEXT | REDUCED).items()]


def decode(data: Any, fetch: Callable[[Any], Any]) -> Any:
    def each(items: Any) -> list[Any]:
        return [decode(item, fetch) for item in items]

    if not isinstance(data, list):
        return data
    kind, content = data
    if kind in COLLECTIONS:
        return COLLECTIONS[kind](each(content))
    if kind in MAPPINGS:
        factory = each(content[2:]) if kind == "defaultdict" else []
        return MAPPINGS[kind](*factory, dict(zip(each(content[0]), each(content[1]), strict=True)))
    if kind in REDUCED:
        return REDUCED[kind](*each(content))
    if kind in ("ndarray", "Series", "DataFrame"):
        return _array(kind, *each(content))
    if kind == "namedtuple":
        names, values = tuple(content[0]), each(content[1])
        if any(callable(value) and hasattr(str, name) for name, value in zip(names[1:], values, strict=True)):
            return tuple(values)  # or a field could pose as a text's method
        if names not in _classes:
            _classes[names] = collections.namedtuple(names[0], names[1:], rename=True)
        return tuple.__new__(_classes[names], values)
    if kind == "error" and (found := error_class(content)).__module__ != "builtins":  # which would catch an assertion
        return found
    readers = {"int": lambda text: int(text, 16), "bytes": bytes.fromhex, "type": TYPES.__getitem__, "object": fetch}
    return (readers | SENT_AS_TEXT)[kind](content)


def error_names(kind: type) -> tuple[str, ...]:
    names = tuple(base.__name__ for base in kind.__mro__ if issubclass(base, Exception))
    _classes.setdefault(("", *names), kind)
    return names


def error_class(names: Sequence[str]) -> Any:
    """The built-in error of that name, or else a class that stands for the other side's, with the same bases."""
    if isinstance(found := getattr(builtins, names[0], None), type) and issubclass(found, Exception):
        return found
    return _classes.setdefault(("", *names), type(names[0], (error_class(names[1:]),), {}))


def _array_parts(value: Any) -> list[Any] | None:
    """For the arrays and scalars of numpy, and the tables of pandas."""
    package, name = type(value).__module__.partition(".")[0], type(value).__name__
    if package == "numpy" and hasattr(value, "tolist") and not isinstance(value, type):
        return ["ndarray", value.tolist(), value.dtype.str, value.shape]
    if package == "pandas" and name in ("Series", "DataFrame"):
        table = value.to_frame(0) if name == "Series" else value
        return [name, table.to_dict("tight"), [str(dtype) for dtype in table.dtypes], getattr(value, "_name", None)]
    return None


def _array(kind: str, values: Any, dtype: Any, more: Any) -> Any:
    if kind == "ndarray":
        return importlib.import_module("numpy").array(values, dtype).reshape(more)[()]
    table = importlib.import_module("pandas").DataFrame.from_dict(values, "tight")
    table = table.astype(dict(zip(table.columns, dtype, strict=True)))
    return table[0].rename(more) if kind == "Series" else table
