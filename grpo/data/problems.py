"""From a table's rows to problems: a prompt, an answer and the other columns."""

import ast
import contextlib
import json
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpo.data.columns import Field, field_name, find_field, value_at
from grpo.data.settings import Source
from grpo.data.tables import Row, Table
from grpo.data.template import check_template
from grpo.errors import InputError
from rewards.scorer import Scorer

Messages = list[dict[str, Any]]

_WRITTEN_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")
_MISSING_COMMA = re.compile(r"""(?<=["']\})\s+(?=\{'(role|content)')""")  # as numpy prints an array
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
    return Layout(table.name, table.unit, table.columns, source, labels, prompt, answer)


def read_problem(layout: Layout, row: Row) -> Problem:
    number, cells = row
    content, answer = _parsed(value_at(cells, layout.prompt_field)), value_at(cells, layout.answer_field)
    if _is_conversation(layout.prompt_field) and _has_reply(content):
        content, answer = content[:-1], answer if layout.answer_field else content[-1]["content"]
    problem = Problem(layout, number, content, answer, cells)
    if layout.prompt_field and not _is_prompt(content):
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
        _has_reply(_parsed(value_at(c, layout.prompt_field))) for _, c in table.rows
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


def _parsed(content: Any) -> Any:
    """In a CSV file, messages are a text: JSON, or Python as pandas writes it."""
    if isinstance(content, str) and _WRITTEN_MESSAGES.match(content):
        for parse in (json.loads, lambda text: ast.literal_eval(_MISSING_COMMA.sub(", ", text))):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return parse(content)
        return [content]  # which is refused
    return content


def _is_conversation(field: Field | None) -> bool:
    """A `messages` column holds the reply too, where a `prompt` column holds at most its beginning."""
    return field_name(field).casefold() == "messages"


def _has_reply(content: Any) -> bool:
    return isinstance(content, list) and len(content) > 1 and _is_prompt(content) and content[-1]["role"] == "assistant"


def _is_prompt(content: Any) -> bool:
    if isinstance(content, list):
        return bool(content) and all(
            isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
            for m in content
        )
    return isinstance(content, str) and bool(content.strip())
