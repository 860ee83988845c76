"""Which columns hold the prompt and the answer, and which rows `data.keep` leaves."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo.data.conditions import meets
from grpo.data.messages import is_prompt, read_content
from grpo.data.settings import Source
from grpo.data.tables import Table
from grpo.errors import InputError
from rewards.records import find_column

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
