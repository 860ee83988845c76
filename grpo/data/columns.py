"""Reads a table's cells: finds the prompt's and the answer's columns, parses chat messages, applies `data.keep`."""

import ast
import contextlib
import json
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo.config.data import Source
from grpo.data.tables import Table
from grpo.errors import InputError
from rewards.records import find_column

Messages = list[dict[str, Any]]
FieldPath = tuple[str, ...]  # a column, then the keys within it

# The first list that has a match decides. Two matches within one list are ambiguous. The dotted name is verl's.
_USUAL_COLUMNS = {
    "prompt_field": [["prompt"], ["question", "problem", "messages"]],
    "answer_field": [
        ["reward_model.ground_truth"],
        ["answer"],
        ["solution", "target", "ground_truth"],
        ["label"],
        ["answerKey"],
    ],
}
GOLD_COLUMNS = [name for names in _USUAL_COLUMNS["answer_field"] for name in names]

# These tell chat messages that were saved as a text from a text that only starts like them.
_OPENING = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")
_CHAT_ROLE = re.compile(r"""["']role["']\s*:\s*["'](system|developer|user|assistant|tool)""")
_TEXT_BEHIND = re.compile(r"\}\s*\]\s*[^\s,}\]]")
_MISSING_COMMA = re.compile(r"""(?<=["']\})\s+(?=\{'(role|content)')""")  # as numpy prints an array


def expected_columns(source: Source) -> list[str]:
    usual = [name for tiers in _USUAL_COLUMNS.values() for names in tiers for name in names]
    return [*filter(None, [source.prompt_field, source.answer_field]), *usual]


def find_field(table: Table, source: Source, key: str, required: bool, used: bool) -> FieldPath | None:
    """Finds the column for `key`, which is prompt_field or answer_field.

    It must exist if it is `required` or named in the config, and it must be unambiguous if it is `used`.
    """
    given, role, hint = getattr(source, key), key.removesuffix("_field"), f"Set data.{key} to one of"
    for names in [[given]] if given else _USUAL_COLUMNS[key]:
        found = [field for name in names for field in fields_named(table, name)]
        if len(found) == 1 or (found and used and _agree(table, found)):
            return found[0]
        if found and (used or given):
            listed = ", ".join(map(field_name, found))
            raise InputError(f"{table.name} has several columns that could be the {role}. {hint}: {listed}.")
        if found:
            return None
    if required or given:
        wanted = repr(given or role)
        raise InputError(f"{table.name} has no column {wanted}. {hint}: {', '.join(sorted(table.columns))}.")
    return None


def field_name(field: FieldPath | None) -> str:
    return ".".join(field or ())


def value_at(cells: Mapping[str, Any], field: Sequence[str] | None) -> Any:
    value: Any = cells if field else None
    for key in field or ():
        value = value.get(key) if isinstance(value, Mapping) else None
    return None if isinstance(value, float) and value != value else value  # pandas writes NaN for an empty cell


def fields_named(table: Table, name: str) -> list[FieldPath]:
    if column := find_column(name, table.columns):
        return [(column,)]
    if alike := [(column,) for column in table.columns if find_column(name, [column])]:
        return list(alike)
    outer, *keys = name.split(".")
    field = (find_column(outer, table.columns) or "", *keys)
    return [field] if keys and any(value_at(cells, field) is not None for _, cells in table.rows) else []


def _agree(table: Table, fields: Sequence[FieldPath]) -> bool:
    """Whether they hold the same text in every row, so that it does not matter which is used."""

    def text(cell: Any) -> str:
        if isinstance(content := read_content(cell), list) and is_prompt(content):
            is_one_question = [message["role"] for message in content] in (["user"], ["user", "assistant"])
            return content[0]["content"].strip() if is_one_question else repr(content)
        return "" if cell is None else str(cell).strip()

    return all(len({text(value_at(cells, field)) for field in fields}) == 1 for _, cells in table.rows)


def read_content(cell: Any) -> Any:
    """The cell as a text, or as messages with text contents. Anything else is returned for `is_prompt` to refuse."""
    if isinstance(cell, str) and _OPENING.match(cell):
        parsed = parse_cell(cell)
        if isinstance(parsed, list) and is_prompt(messages := read_content(parsed)):
            return messages
        if _CHAT_ROLE.search(cell) and isinstance(parsed, list):
            return parsed
        is_cut_off = _CHAT_ROLE.search(cell) and not _TEXT_BEHIND.search(cell)
        return [cell] if is_cut_off else cell
    return [_with_text(message) for message in cell] if isinstance(cell, list) else cell


def is_prompt(content: Any) -> bool:
    if isinstance(content, list):
        return bool(content) and all(
            isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
            for m in content
        )
    return isinstance(content, str) and bool(content.strip())


def non_text_part(content: Any) -> str | None:
    """The type of the first part of a message that is not text."""
    for message in content if isinstance(content, list) else []:
        parts = message.get("content") if isinstance(message, dict) else None
        for part in parts if isinstance(parts, list) else []:
            kind = (part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
            if kind != "str" and not (kind in ("text", "input_text", "output_text") and type(part.get("text")) is str):
                return str(kind)
    return None


def _with_text(message: Any) -> Any:
    if not isinstance(message, dict) or isinstance(content := message.get("content"), str):
        return message
    if content is None and (message.get("tool_calls") or message.get("function_call")):
        return message | {"content": ""}
    if isinstance(content, list) and content and non_text_part([message]) is None:
        return message | {"content": "".join(part if isinstance(part, str) else part["text"] for part in content)}
    return message


def parse_cell(text: str) -> Any:
    """Parses a list or mapping that was saved as JSON, or as Python by pandas. Returns None for any other text."""
    for parse in (json.loads, lambda text: ast.literal_eval(_MISSING_COMMA.sub(", ", text))):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return None


def without_nulls(value: Any) -> Any:
    """Arrow gives every mapping in a column all the keys that any of them has, set to None. This removes them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def keep_rows(table: Table, conditions: Mapping[str, Any]) -> Table:
    """The conditions are tried in order, so an earlier one can take out the rows that a later one cannot judge."""
    rows = table.rows
    for name, condition in conditions.items():
        if len(fields := fields_named(table, name)) != 1:
            raise InputError(f"data.keep: {table.name} has no column {name!r}. It has: {', '.join(table.columns)}.")
        kept = []
        for number, cells in rows:
            cell = value_at(cells, fields[0])
            try:
                if _meets(cell, condition):
                    kept.append((number, cells))
            except ValueError as error:
                raise InputError(
                    f"data.keep: in {table.name}, {table.unit} {number}, {name} is {reprlib.repr(cell)}, which "
                    f"{error}. Mend the row, or add a `matches` that leaves it out."
                ) from None
        rows = kept
    return replace(table, rows=rows)


def _meets(cell: Any, condition: Any) -> bool:
    """The text "5" from a CSV file counts as the number 5. Raises ValueError if `min` or `max` gets no number."""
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
    """The text that `matches` searches. For chat messages, it is their contents."""
    if isinstance(cell, list):
        return "\n".join(str(item.get("content") if isinstance(item, dict) else item) for item in cell)
    return str(cell)
