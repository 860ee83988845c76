"""Chat messages as data sets hold them."""

import ast
import contextlib
import json
import re
from typing import Any

Messages = list[dict[str, Any]]

_OPENING = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")
_CHAT_ROLE = re.compile(r"""["']role["']\s*:\s*["'](system|developer|user|assistant|tool)""")
_TEXT_BEHIND = re.compile(r"\}\s*\]\s*[^\s,}\]]")
_MISSING_COMMA = re.compile(r"""(?<=["']\})\s+(?=\{'(role|content)')""")  # as numpy prints an array


def parse_cell(text: str) -> Any:
    """In a CSV file, a list is a text: JSON, or Python as pandas writes it. None if it is neither."""
    for parse in (json.loads, lambda text: ast.literal_eval(_MISSING_COMMA.sub(", ", text))):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return None


def read_content(cell: Any) -> Any:
    """A text, or messages whose content is a text. What is neither is returned too, for `is_prompt` to refuse."""
    if isinstance(cell, str) and _OPENING.match(cell):
        parsed = parse_cell(cell)
        if isinstance(parsed, list) and is_prompt(messages := read_content(parsed)):
            return messages
        if _CHAT_ROLE.search(cell) and isinstance(parsed, list):
            return parsed
        is_cut_off = _CHAT_ROLE.search(cell) and not _TEXT_BEHIND.search(cell)
        return [cell] if is_cut_off else cell
    return [_with_text(message) for message in cell] if isinstance(cell, list) else cell


def _with_text(message: Any) -> Any:
    if not isinstance(message, dict) or isinstance(content := message.get("content"), str):
        return message
    if content is None and message.get("tool_calls"):
        return message | {"content": ""}
    if isinstance(content, list) and content and other_part([message]) is None:
        return message | {"content": "".join(part if isinstance(part, str) else part["text"] for part in content)}
    return message


def other_part(content: Any) -> str | None:
    """The type of the first part of a message that is not text."""
    for message in content if isinstance(content, list) else []:
        parts = message.get("content") if isinstance(message, dict) else None
        for part in parts if isinstance(parts, list) else []:
            kind = (part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
            if kind != "str" and not (kind in ("text", "input_text", "output_text") and type(part.get("text")) is str):
                return str(kind)
    return None


def is_prompt(content: Any) -> bool:
    if isinstance(content, list):
        return bool(content) and all(
            isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
            for m in content
        )
    return isinstance(content, str) and bool(content.strip())


def without_padding(value: Any) -> Any:
    """Arrow gives every mapping in a column the keys that any of them has, as None."""
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return [without_padding(item) for item in value] if isinstance(value, list) else value
