"""Turns a table's rows into problems, each with a prompt and an answer, and fills in `data.prompt_template`."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

import numpy

from grpo.config.data import Source
from grpo.data.columns import (
    FieldPath,
    Messages,
    field_name,
    find_field,
    is_prompt,
    non_text_part,
    read_content,
    value_at,
)
from grpo.data.tables import Row, Table
from grpo.data.verifiers import Verifiers, find_verifiers
from grpo.errors import InputError, logger
from rewards.environments.records import Description
from rewards.records import ENVIRONMENT, find_column
from rewards.scorer import Scorer

# This matches an escaped {{name}}, a LaTeX command with its arguments (which is kept as it is), or a placeholder.
_TEMPLATE_PIECE = re.compile(r"\{\{(\w*)\}\}|\\[A-Za-z]+(?:\{\w*\})+|\{([A-Za-z_]\w*)\}")
_NARROW_FLOATS = {"float": numpy.float32, "halffloat": numpy.float16}  # by Arrow's names
_THOUSANDS = r"[. \xa0\u202f]"
_WITH_COMMA = re.compile(
    rf"(?P<before>[-+−$€£\s]*)(?P<number>(?:[1-9]\d{{0,2}}(?:{_THOUSANDS}\d{{3}})+|\d+)(?:,\d+)?)"
    r"(?P<after>(?:[eE][-+]?\d+)?[^\d,]*)"
)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # an unpaired surrogate


@dataclass(frozen=True, eq=False)
class TableLayout:
    """What the problems of one table have in common: where they come from, and which column holds what."""

    name: str
    unit: str  # what a problem's number counts: line or row
    columns: tuple[str, ...]
    source: Source
    rewards: tuple[str, ...]  # the labels of the parts of these problems' score, with an environment's if it gives one
    prompt_field: FieldPath | None
    answer_field: FieldPath | None
    is_arrow: bool = False
    narrow_answers: Any = None  # the Arrow type of the answer's column, if it has floats of fewer than 64 bits
    environment: str | None = None  # the key, among the scorer's environments, of the one that these are played in
    is_rewarded: bool = True  # whether a reward with a weight scores them; only a run with a teacher can do without
    verifiers: Verifiers = Verifiers()  # noqa: RUF009 (it is a tuple)


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    """One row of the data, before any template is applied to it."""

    layout: TableLayout
    number: int
    content: str | Messages | None  # the prompt, which only a row given to `grpo score` may lack
    answer: Any
    cells: dict[str, Any]

    @property
    def origin(self) -> str:
        return f"{self.layout.name}, {self.layout.unit} {self.number}"

    @property
    def columns(self) -> dict[str, Any]:
        """All of the table's columns, with None for those that this row leaves out."""
        return {name: self.cells.get(name) for name in self.layout.columns}


def read_problems(table: Table, source: Source, scorer: Scorer) -> list[Problem]:
    layout = find_layout(table, source, scorer)
    if layout.environment:
        _check_environment(layout, scorer)
    if _is_conversation(layout.prompt_field) and any(
        _has_reply(read_content(value_at(c, layout.prompt_field))) for _, c in table.rows
    ):
        use = "left out" if layout.answer_field else "taken as the answer"
        logger.warning(f"in {table.name}, a conversation's last reply is {use}, and is not shown to the model.")
    problems = [read_problem(layout, row) for row in table.rows]
    blank = [problem for problem in problems if problem.answer is None]
    for label, signature in scorer.signatures(layout.rewards).items():
        if blank and "answer" in signature.wants and signature.form in ("verl", "openrlhf"):
            logger.warning(
                f"{len(blank):,} rows have no answer, from {blank[0].origin} on, so {label} gets None for it. "
                "See data.answer_field."
            )
    return problems


def find_layout(table: Table, source: Source, scorer: Scorer, needs_prompt: bool = True) -> TableLayout:
    key = _environment_key(source, scorer)
    environment = scorer.environments[key].description if key else None
    labels = _labels(source, scorer, environment)
    signatures = scorer.signatures(labels).values()
    has_reset = bool(key and scorer.environments[key].settings.factory)  # which may write the whole first message
    prompt = find_field(table, source, "prompt_field", needs_prompt and not has_reset, used=needs_prompt)
    if needs_prompt and not prompt:
        logger.warning(
            f"{table.name} has no prompt, so the model reads only what the environment's reset returns. If a column "
            "should be shown to it, name that as data.prompt_field."
        )
    needed = any("answer" in s.needs for s in signatures) and not _is_conversation(prompt)
    # A reward that asks for `solution` as a column need not be told which column the answer is.
    used = any("answer" in s.wants for s in signatures)
    used |= environment is not None and ("answer" in environment.needs or environment.form in ("skyrl", "openrlhf"))
    answer = find_field(table, source, "answer_field", needed, used)
    scorer.check_columns(labels, table.columns, table.name)
    if source.prompt_template is not None and prompt:
        check_template(source.prompt_template, set(table.columns), prompt[0], answer[0] if answer else "answer")
    has_math = any(reward.name == "math" for label, reward in scorer.settings.items() if label in labels)
    if answer and source.decimal_comma is None and has_math:
        _refuse_unclear_commas(table, answer[0])
    narrow = _narrow_float_type(table.schema, answer[0]) if answer else None
    is_arrow = table.schema is not None
    weights = {label: reward.weight for label, reward in scorer.settings.items()}
    weights |= {ENVIRONMENT: scorer.environments[key].settings.weight} if key else {}
    is_rewarded = any(weights[label] for label in labels)
    verifiers = find_verifiers(scorer, labels, table.columns, answer or (prompt if _is_conversation(prompt) else None))
    return TableLayout(
        table.name,
        table.unit,
        table.columns,
        source,
        labels,
        prompt,
        answer,
        is_arrow,
        narrow,
        key,
        is_rewarded,
        verifiers,
    )


def _environment_key(source: Source, scorer: Scorer) -> str | None:
    """A source's own environment takes the place of the config's."""
    if source.environment is None:
        return ENVIRONMENT if ENVIRONMENT in scorer.environments else None
    return next(key for key, each in scorer.environments.items() if each.settings == source.environment)


def _labels(source: Source, scorer: Scorer, environment: Description | None) -> tuple[str, ...]:
    labels = tuple(source.rewards or scorer.settings)
    if environment is None:
        return labels
    if environment.gives_reward:
        return tuple(dict.fromkeys([*labels, ENVIRONMENT]))
    return tuple(label for label in labels if label != ENVIRONMENT)


def _check_environment(layout: TableLayout, scorer: Scorer) -> None:
    """Refuses data on which no episode could start."""
    description = scorer.environments[str(layout.environment)].description
    has_answer = layout.answer_field or _is_conversation(layout.prompt_field)
    for name in description.needs:
        if not (has_answer if name == "answer" else find_column(name, layout.columns)):
            fix = "Set data.answer_field to" if name == "answer" else "Name the parameter after"
            raise InputError(
                f"The environment's reset asks for {name!r}, which {layout.name} does not have. "
                f"{fix} one of: {', '.join(layout.columns)}."
            )


def read_problem(layout: TableLayout, row: Row) -> Problem:
    number, cells = row[0], _with_answer_normalised(layout, row[1])
    content, answer = read_content(value_at(cells, layout.prompt_field)), value_at(cells, layout.answer_field)
    if _is_conversation(layout.prompt_field) and _has_reply(content):
        *content, reply = content
        if not layout.answer_field:
            answer = reply["content"] or None
    problem = Problem(layout, number, "" if layout.environment and not layout.prompt_field else content, answer, cells)
    if layout.prompt_field and not is_prompt(content):
        if part := non_text_part(content):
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


def texts(content: str | Messages | None) -> list[str]:
    return [message["content"] for message in content] if isinstance(content, list) else [content or ""]


def _is_conversation(field: FieldPath | None) -> bool:
    """A `messages` column holds the reply too, where a `prompt` column holds at most its beginning."""
    return field_name(field).casefold() == "messages"


def _has_reply(content: Any) -> bool:
    return isinstance(content, list) and len(content) > 1 and is_prompt(content) and content[-1]["role"] == "assistant"


def _with_answer_normalised(layout: TableLayout, cells: dict[str, Any]) -> dict[str, Any]:
    """Undoes float32 rounding and decimal commas. It changes the cell, as a reward may ask for that by name."""
    if not layout.answer_field or (column := layout.answer_field[0]) not in cells:
        return cells
    if layout.narrow_answers is not None:
        return cells | {column: _shortest_decimal(cells[column], layout.narrow_answers)}
    return cells | {column: _with_decimal_point(cells[column])} if layout.source.decimal_comma else cells


def _narrow_float_type(schema: Any, column: str) -> Any:
    """The column's Arrow type, if it holds floats of fewer than 64 bits."""
    kind = schema.field(column).type if schema is not None and column in schema.names else None
    return kind if "float" in str(kind) else None


def _shortest_decimal(value: Any, kind: Any) -> Any:
    """A float32 of 0.1 is 0.10000000149 in Python. The shortest decimal that gives it is what was written."""
    if isinstance(value, dict):
        return {key: _shortest_decimal(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_shortest_decimal(item, kind.value_type) for item in value]
    narrow = _NARROW_FLOATS.get(str(getattr(kind, "value_type", kind)))
    return float(str(narrow(value))) if narrow and isinstance(value, float) and not value.is_integer() else value


def _with_decimal_point(answer: Any) -> Any:
    """`1.234,5` becomes `1234.5`. Anything but a single such number, perhaps with a unit, is left unchanged."""
    if not (match := isinstance(answer, str) and _WITH_COMMA.fullmatch(answer)):
        return answer
    return match["before"] + re.sub(_THOUSANDS, "", match["number"]).replace(",", ".") + match["after"]


def _refuse_unclear_commas(table: Table, column: str) -> None:
    """Semicolons between cells suggest decimal commas, as spreadsheets write them in such locales."""
    if table.delimiter != ";":
        return
    for number, cells in table.rows:
        if "," in (answer := cells.get(column) or "") and (decimal := _with_decimal_point(answer)) != answer:
            raise InputError(
                f"{table.name}, line {number}: the answer {answer!r} may have a decimal comma, as the file has "
                f"semicolons. Set data.decimal_comma to true if it is {decimal.strip()}, or to false if commas "
                "separate thousands or values."
            )


def template_columns(template: str) -> set[str]:
    return {match[2] for match in _TEMPLATE_PIECE.finditer(template) if match[2]}


def check_template(template: str, columns: set[str], prompt_field: str, answer_field: str) -> None:
    names = template_columns(template)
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

    return _TEMPLATE_PIECE.sub(fill, template)
