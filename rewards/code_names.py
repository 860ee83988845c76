"""How a config names the user's code: file.py:name, module:name, or a mark for a Python object."""

import os
import re
import sys
from typing import Any

OBJECT_MARK = "<python object>"
SOURCE = re.compile(r".+:[^\W\d][\w.]*")  # file.py:name or module:name


def object_name(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a functools.partial
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def check_source(source: Any, expected: str = "file.py:name or module:name") -> Any:
    """Refuses a setting that should name the user's code, or be it."""
    if isinstance(source, str) and source.startswith(OBJECT_MARK):
        name = source.rpartition(":")[2]
        raise ValueError(f"{name} was a Python object. Pass it to grpo.train again, or name its file here")
    is_named = isinstance(source, str) and SOURCE.fullmatch(source)
    # With `execute`, it is an instance of verl's BaseTool.
    if not (is_named or source is None or callable(source) or hasattr(source, "execute")):
        raise ValueError(f"must be {expected}, but is {source!r}")
    return source


def saved_name(function: Any, title: str) -> str:
    """An object is saved as the place that it can be loaded from, if there is one."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not function:
        return f"{OBJECT_MARK}:{title}"
    file = getattr(module, "__file__", None) or ""
    return f"{os.path.abspath(file) if file.endswith('.py') else module.__name__}:{name}"
