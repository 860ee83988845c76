"""From a table's rows to problems: a prompt, an answer and the other columns."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpo.data.columns import Field, field_name, find_field, value_at
from grpo.data.golds import narrow_type, refuse_unclear_commas, shortest, with_decimal_point
from grpo.data.messages import Messages, is_prompt, other_part, read_content
from grpo.data.settings import Source
from grpo.data.tables import Row, Table
from grpo.data.template import check_template
from grpo.errors import InputError
from rewards.scorer import Scorer

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, eq=False)
class Layout:
    """What the problems of one table have in common."""

    name: str
    unit: str
    columns: tuple[str, ...]
    source: Source
    rewards: tuple[str, ...]
    prompt_field: Field | None
    answer_field: Field | None
    is_arrow: bool = False
    narrow_answers: Any = None  # the Arrow type of the answer's column, if it has floats of fewer than 64 bits


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    layout: Layout
    number: int
    content: str | Messages | None  # as in the data. None only for a saved completion.
    answer: Any
    cells: dict[str, Any]

    @property
    def origin(self) -> str:
        return f"{self.layout.name}, {self.layout.unit} {self.number}"

    @property
    def columns(self) -> dict[str, Any]:
        """As in a table, a cell that the row leaves out is empty."""
        return {name: self.cells.get(name) for name in self.layout.columns}


def find_layout(table: Table, source: Source, scorer: Scorer, needs_prompt: bool = True) -> Layout:
    labels = tuple(source.rewards or scorer.parts)
    signatures = scorer.signatures(labels).values()
    prompt = find_field(table, source, "prompt_field", needs_prompt, used=needs_prompt)
    needed = any("answer" in s.needs for s in signatures) and not _is_conversation(prompt)
    # A reward that asks for `solution` as a column need not be told which column the answer is.
    answer = find_field(table, source, "answer_field", needed, used=any("answer" in s.wants for s in signatures))
    scorer.check_columns(labels, table.columns, table.name)
    if source.prompt_template is not None and prompt:
        check_template(source.prompt_template, set(table.columns), prompt[0], answer[0] if answer else "answer")
    if answer and source.decimal_comma is None and any(scorer.parts[name].settings.name == "math" for name in labels):
        refuse_unclear_commas(table, answer[0])
    narrow = narrow_type(table.schema, answer[0]) if answer else None
    is_arrow = table.schema is not None
    return Layout(table.name, table.unit, table.columns, source, labels, prompt, answer, is_arrow, narrow)


def read_problem(layout: Layout, row: Row) -> Problem:
    number, cells = row[0], _with_gold_as_meant(layout, row[1])
    content, answer = read_content(value_at(cells, layout.prompt_field)), value_at(cells, layout.answer_field)
    if _is_conversation(layout.prompt_field) and _has_reply(content):
        content, answer = content[:-1], answer if layout.answer_field else content[-1]["content"] or None
    problem = Problem(layout, number, content, answer, cells)
    if layout.prompt_field and not is_prompt(content):
        if part := other_part(content):
            raise InputError(
                f"{problem.origin}: a message has a part of type {part!r} without text, and only text can be "
                "trained on. Remove the part or the row."
            )
        found = "empty" if content is None else reprlib.repr(content)
        raise InputError(
            f"{problem.origin}: {field_name(layout.prompt_field)} is {found}. "
            "It must be a text, or a list of messages that each have a text `role` and `content`."
        )
    if any(not text.isascii() and _HALF_CHARACTER.search(text) for text in texts(content)):
        raise InputError(f"{problem.origin}: the prompt holds half a character, such as \\ud83d. Mend or remove it.")
    return problem


def read_problems(table: Table, source: Source, scorer: Scorer, notify: Callable[[str], None]) -> list[Problem]:
    layout = find_layout(table, source, scorer)
    if _is_conversation(layout.prompt_field) and any(
        _has_reply(read_content(value_at(c, layout.prompt_field))) for _, c in table.rows
    ):
        use = "left out" if layout.answer_field else "taken as the answer"
        notify(f"in {table.name}, a conversation's last reply is {use}, and is not shown to the model.")
    problems = [read_problem(layout, row) for row in table.rows]
    blank = [problem for problem in problems if problem.answer is None]
    for label, signature in scorer.signatures(layout.rewards).items():
        if blank and "answer" in signature.wants and signature.form in ("verl", "openrlhf"):
            notify(
                f"{len(blank):,} rows have no answer, from {blank[0].origin} on, so {label} gets None for it. "
                "See data.answer_field."
            )
    return problems


def texts(content: str | Messages | None) -> list[str]:
    return [message["content"] for message in content] if isinstance(content, list) else [content or ""]


def _with_gold_as_meant(layout: Layout, cells: dict[str, Any]) -> dict[str, Any]:
    """In its column too, as a reward may ask for that by name."""
    if not layout.answer_field or (column := layout.answer_field[0]) not in cells:
        return cells
    if layout.narrow_answers is not None:
        return cells | {column: shortest(cells[column], layout.narrow_answers)}
    return cells | {column: with_decimal_point(cells[column])} if layout.source.decimal_comma else cells


def _is_conversation(field: Field | None) -> bool:
    """A `messages` column holds the reply too, where a `prompt` column holds at most its beginning."""
    return field_name(field).casefold() == "messages"


def _has_reply(content: Any) -> bool:
    return isinstance(content, list) and len(content) > 1 and is_prompt(content) and content[-1]["role"] == "assistant"
