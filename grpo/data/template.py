"""Checks and fills in `data.prompt_template`."""

import re
from typing import Any

from grpo.errors import InputError
from rewards.records import find_column

# This matches an escaped {{name}}, a LaTeX command with its arguments (which is kept as it is), or a placeholder.
_TEMPLATE_PIECE = re.compile(r"\{\{(\w*)\}\}|\\[A-Za-z]+(?:\{\w*\})+|\{([A-Za-z_]\w*)\}")


def template_columns(template: str) -> set[str]:
    return {match[2] for match in _TEMPLATE_PIECE.finditer(template) if match[2]}


def check_template(template: str, columns: set[str], prompt_field: str | None, answer_field: str) -> None:
    names = template_columns(template)
    offered = ", ".join(
        f"{{{name}}}" for name in [*["prompt"] * bool(prompt_field), *sorted(columns - {"prompt", answer_field})]
    )
    if any(find_column(name, [answer_field]) for name in names):
        raise InputError(
            f"data.prompt_template holds {{{answer_field}}}, which would show the model the answer. "
            f"For the literal text, write {{{{{answer_field}}}}}. If it is part of the question, call the column "
            "`target`, and have the reward ask for it by that name."
        )
    if unknown := [name for name in names - {"prompt"} if not find_column(name, columns)]:
        raise InputError(f"data.prompt_template: the data has no column {min(unknown)!r}. Use {offered}.")
    if prompt_field and "prompt" not in names and not find_column(prompt_field, names):
        raise InputError(
            "data.prompt_template has no {prompt} placeholder, so the question would be left out. Add it or, if "
            f"`{prompt_field}` is not the question, name another column as data.prompt_field."
        )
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

    return _TEMPLATE_PIECE.sub(fill, template)
