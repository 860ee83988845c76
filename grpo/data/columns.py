"""MERGED: Which columns hold the prompt and the answer, and which rows `data.keep` leaves.

Chat messages as data sets hold them.
"""

import ast
import contextlib
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo.config.data import Source, meets
from grpo.data.tables import Table
from grpo.errors import InputError
from rewards.records import find_column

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


VERL_ANSWER = "reward_model.ground_truth"
# The first rank that has a match decides. Two matches within a rank are ambiguous.
USUAL = {
    "prompt_field": [["prompt"], ["question", "problem", "messages"]],
    "answer_field": [[VERL_ANSWER], ["answer"], ["solution", "target", "ground_truth"], ["label"]],
}

Field = tuple[str, ...]  # a column, then the keys within it


def field_name(field: Field | None) -> str:
    return ".".join(field or ())


def expected_columns(source: Source) -> list[str]:
    usual = [name for ranks in USUAL.values() for rank in ranks for name in rank]
    return [*filter(None, [source.prompt_field, source.answer_field]), *usual]


def find_field(table: Table, source: Source, key: str, required: bool, used: bool) -> Field | None:
    """`key` is prompt_field or answer_field. If named in the config it must exist, and if used, be unambiguous."""
    given, role, hint = getattr(source, key), key.removesuffix("_field"), f"Set data.{key} to one of"
    for rank in [[given]] if given else USUAL[key]:
        found = [field for name in rank for field in _fields(table, name)]
        if len(found) == 1 or (found and used and _agree(table, found)):
            return found[0]
        if found and (used or given):
            names = ", ".join(map(field_name, found))
            raise InputError(f"{table.name} has several columns that could be the {role}. {hint}: {names}.")
        if found:
            return None
    if required or given:
        wanted = repr(given or role)
        raise InputError(f"{table.name} has no column {wanted}. {hint}: {', '.join(sorted(table.columns))}.")
    return None


def _agree(table: Table, fields: Sequence[Field]) -> bool:
    """Whether they hold the same text in every row, so that it does not matter which is used."""

    def text(cell: Any) -> str:
        if isinstance(content := read_content(cell), list) and is_prompt(content):
            is_one_question = [message["role"] for message in content] in (["user"], ["user", "assistant"])
            return content[0]["content"].strip() if is_one_question else repr(content)
        return "" if cell is None else str(cell).strip()

    return all(len({text(value_at(cells, field)) for field in fields}) == 1 for _, cells in table.rows)


def keep_rows(table: Table, conditions: Mapping[str, Any]) -> Table:
    """The conditions are tried in order, so an earlier one can take out the rows that a later one cannot judge."""
    rows = table.rows
    for name, condition in conditions.items():
        if len(fields := _fields(table, name)) != 1:
            raise InputError(f"data.keep: {table.name} has no column {name!r}. It has: {', '.join(table.columns)}.")
        kept = []
        for number, cells in rows:
            cell = value_at(cells, fields[0])
            try:
                kept += [(number, cells)] * meets(cell, condition)
            except ValueError as error:
                raise InputError(
                    f"data.keep: in {table.name}, {table.unit} {number}, {name} is {reprlib.repr(cell)}, which "
                    f"{error}. Mend the row, or add a `matches` that leaves it out."
                ) from None
        rows = kept
    return replace(table, rows=rows)


def _fields(table: Table, name: str) -> list[Field]:
    if column := find_column(name, table.columns):
        return [(column,)]
    if alike := [(column,) for column in table.columns if find_column(name, [column])]:
        return list(alike)
    outer, *keys = name.split(".")
    field = (find_column(outer, table.columns) or "", *keys)
    return [field] if keys and any(value_at(cells, field) is not None for _, cells in table.rows) else []


def value_at(cells: Mapping[str, Any], field: Sequence[str] | None) -> Any:
    value: Any = cells if field else None
    for key in field or ():
        value = value.get(key) if isinstance(value, Mapping) else None
    return None if isinstance(value, float) and value != value else value  # pandas writes NaN for an empty cell
