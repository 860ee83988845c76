"""Filling in `data.prompt_template`."""

import re
from typing import Any

from grpo.errors import InputError
from rewards.records import find_column

# In order: an escaped {{name}}, a LaTeX command with its arguments (kept as it is), a placeholder.
_PIECE = re.compile(r"\{\{(\w*)\}\}|\\[A-Za-z]+(?:\{\w*\})+|\{([A-Za-z_]\w*)\}")


def check_template(template: str, columns: set[str], prompt_field: str, answer_field: str) -> None:
    names = {match[2] for match in _PIECE.finditer(template) if match[2]}
    offered = ", ".join(f"{{{name}}}" for name in ["prompt", *sorted(columns - {"prompt", answer_field})])
    if any(find_column(name, [answer_field]) for name in names):
        raise InputError(
            f"data.prompt_template holds {{{answer_field}}}, which would show the model the answer. "
            f"For the literal text, write {{{{{answer_field}}}}}."
        )
    if unknown := [name for name in names - {"prompt"} if not find_column(name, columns)]:
        raise InputError(f"data.prompt_template: the data has no column {min(unknown)!r}. Use {offered}.")
    if "prompt" not in names and not find_column(prompt_field, names):
        raise InputError("data.prompt_template has no {prompt} placeholder, so the question would be left out. Add it.")
    if re.search(r"\\n(?![a-z])", template):  # but not LaTeX's \neq
        raise InputError(
            "data.prompt_template holds a backslash and an n, not a line break. Write the line break itself: "
            "$'a\\nb' in a shell, or \"a\\nb\" in YAML."
        )


def fill_template(template: str, values: dict[str, Any]) -> str:
    """Raises KeyError for a placeholder without a value."""

    def fill(match: re.Match[str]) -> str:
        if match[1] is not None:
            return f"{{{match[1]}}}"
        if not match[2]:
            return match[0]
        if (value := values.get(match[2] if match[2] in values else find_column(match[2], values) or "")) is None:
            raise KeyError(match[2])
        return str(value)

    return _PIECE.sub(fill, template)
