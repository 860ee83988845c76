"""Turns a table's rows into problems, each with a prompt and an answer."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from types import MappingProxyType
from typing import Any

from grpo.config.data import Source
from grpo.data.columns import (
    Messages,
    field_name,
    is_prompt,
    non_text_part,
    read_content,
    value_at,
)
from grpo.data.layout import TableLayout, find_layout, is_conversation
from grpo.data.numbers import shortest_decimal, with_decimal_point
from grpo.data.options import PLACEHOLDERS, has_letters, lists
from grpo.data.pictures import PLACE, Picture, Pictures, listed, pictures_in, placed, with_marked_parts
from grpo.data.tables import Row, Table
from grpo.data.template import fill_template, template_columns
from grpo.errors import InputError, logger
from rewards.environments.records import Description
from rewards.image_marks import MARK
from rewards.records import find_column
from rewards.user_code import UserCode

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # an unpaired surrogate
OPENING_MARKS = re.compile(f"(?:{MARK.pattern})+")
NO_PICTURES: Pictures = MappingProxyType({})


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    """One row of the data, before any template is applied to it."""

    layout: TableLayout
    number: int
    content: str | Messages | None  # the prompt, which only a row given to `grpo score` may lack
    answer: Any
    cells: dict[str, Any]
    pictures: Pictures = field(default_factory=lambda: NO_PICTURES)  # those that `content` has marks for
    original: "Problem | None" = None  # if the control has given it other images: the row with its own

    @property
    def origin(self) -> str:
        return f"{self.layout.name}, {self.layout.unit} {self.number}"

    @property
    def shown(self) -> list[Picture]:
        return pictures_in(texts(self.content), self.pictures)

    @property
    def columns(self) -> dict[str, Any]:
        """All of the table's columns, with None for those that this row leaves out."""
        return {name: self.cells.get(name) for name in self.layout.columns}


def read_problems(table: Table, source: Source, code: UserCode) -> list[Problem]:
    layout = find_layout(table, source, code)
    if layout.environment:
        _check_environment(layout, layout.environment.description)
    if is_conversation(layout.prompt_field) and any(
        _has_reply(read_content(with_marked_parts(value_at(c, layout.prompt_field))[0])) for _, c in table.rows
    ):
        use = "left out" if layout.answer_field else "taken as the answer"
        logger.warning(f"in {table.name}, a conversation's last reply is {use}, and is not shown to the model.")
    if layout.image_column:
        with ThreadPool() as threads:  # Pillow decodes without the interpreter's lock
            problems = list(threads.imap(partial(read_problem, layout), table.rows, 16))
    else:
        problems = [read_problem(layout, row) for row in table.rows]
    may_show = layout.options.fields or layout.environment or source.system_prompt or source.prompt_template
    if layout.options.is_choice and not may_show:
        shown = (" ".join(texts(problem.content)) for problem in problems[:100])
        if not any(map(has_letters, shown)):
            logger.warning(
                f"the prompts of {table.name} list no options, and no column was found to hold them, so the model is "
                "not shown any. Call their column `choices`, or put them into data.prompt_template."
            )
    blank = [problem for problem in problems if problem.answer is None]
    for label, signature in code.scorer.signatures(layout.rewards).items():
        if blank and "answer" in signature.wants and signature.form in ("verl", "openrlhf"):
            logger.warning(
                f"{len(blank):,} rows have no answer, from {blank[0].origin} on, so {label} gets None for it. "
                "See data.answer_field."
            )
    return problems


def _check_environment(layout: TableLayout, description: Description) -> None:
    """Refuses data on which no episode could start."""
    has_answer = layout.answer_field or is_conversation(layout.prompt_field)
    for name in description.needs:
        if not (has_answer if name == "answer" else find_column(name, layout.columns)):
            fix = "Set data.answer_field to" if name == "answer" else "Name the parameter after"
            raise InputError(
                f"The environment asks for {name!r}, which {layout.name} does not have. "
                f"{fix} one of: {', '.join(layout.columns)}."
            )


def read_problem(layout: TableLayout, row: Row) -> Problem:
    number, cells = row[0], _with_answer_normalised(layout, row[1])
    origin = f"{layout.name}, {layout.unit} {number}"
    cells = layout.images.read(cells, next(iter(layout.prompt_field or ()), None), origin) if layout.images else cells
    (content, pictures), answer = whole_prompt(layout, cells, origin), value_at(cells, layout.answer_field)
    if is_conversation(layout.prompt_field) and _has_reply(content):
        *content, reply = content
        if not layout.answer_field:
            answer = reply["content"] or None
    if layout.options.is_choice and isinstance(answer, str) and answer.isdecimal():
        answer = layout.options.letters(cells).get(answer, answer)  # some of ARC's rows count in numbers
    content = content or "" if layout.environment and not layout.prompt_field else content
    problem = Problem(layout, number, content, answer, cells, pictures)
    if layout.is_templated:
        problem = replace(problem, content=shown_prompt(content or "", problem))
    if layout.prompt_field and not is_prompt(content):
        if part := non_text_part(content):
            raise InputError(
                f"{problem.origin}: a message has a part of type {part!r} without text, and only text and images can "
                "be trained on. Remove the part or the row."
            )
        found = "empty" if content is None else reprlib.repr(content)
        raise InputError(
            f"{problem.origin}: {field_name(layout.prompt_field)} is {found}. "
            "It must be a text, or a list of messages that each have a text `role` and `content`."
        )
    is_only_image = layout.is_templated and not template_columns(layout.source.prompt_template or "")
    if layout.image_column and not pictures and (is_only_image or any(map(PLACE.search, texts(content)))):
        raise InputError(f"{origin}: the prompt asks for an image, and the row has none. Mend or remove the row.")
    if any(not text.isascii() and _HALF_CHARACTER.search(text) for text in texts(content)):
        raise InputError(f"{problem.origin}: the prompt holds half a character, such as \\ud83d. Mend or remove it.")
    return problem


def whole_prompt(layout: TableLayout, cells: dict[str, Any], origin: str) -> tuple[Any, Pictures]:
    """The prompt's cell as a text or as messages, with any replies in it, and with a mark for each image."""
    cell = value_at(cells, layout.prompt_field)
    if not layout.images:
        return read_content(cell), NO_PICTURES
    (marked, in_parts), in_column = with_marked_parts(cell), listed(cells.get(layout.image_column or ""))
    content = read_content(marked)
    if not (in_column or marked is not cell):
        return content, NO_PICTURES
    known = {picture.digest: picture for picture in in_parts + in_column}
    if in_column and [picture.digest for picture in in_column] == [picture.digest for picture in in_parts]:
        in_column = []  # some files have them twice
    if is_prompt(content) or not content:
        roles = [message["role"] for message in content] if isinstance(content, list) else []
        written = iter(placed(texts(content), roles.index("user") if "user" in roles else 0, in_column, origin))
        content = with_texts(content or "", lambda _: next(written))
    return content, known


def with_texts(content: Any, change: Callable[[str], str]) -> Any:
    return [m | {"content": change(m["content"])} for m in content] if isinstance(content, list) else change(content)


def texts(content: str | Messages | None) -> list[str]:
    return [message["content"] for message in content] if isinstance(content, list) else [content or ""]


def _has_reply(content: Any) -> bool:
    return isinstance(content, list) and len(content) > 1 and is_prompt(content) and content[-1]["role"] == "assistant"


def _with_answer_normalised(layout: TableLayout, cells: dict[str, Any]) -> dict[str, Any]:
    """Undoes float32 rounding and decimal commas. It changes the cell, as a reward may ask for that by name."""
    if not layout.answer_field or (column := layout.answer_field[0]) not in cells:
        return cells
    if layout.narrow_answers is not None:
        return cells | {column: shortest_decimal(cells[column], layout.narrow_answers)}
    return cells | {column: with_decimal_point(cells[column])} if layout.source.decimal_comma else cells


def shown_prompt(text: str, problem: Problem, run_has_images: bool = False) -> str:
    """The prompt's text in the template, with the row's options where that puts them, or else after the text."""
    layout, values = problem.layout, dict(problem.cells)
    template = layout.source.prompt_template or "{prompt}"
    if problem.pictures and (
        opening := OPENING_MARKS.match(text)
    ):  # those images go where the template says, or before it
        text, shown = text[opening.end() :], pictures_in([opening[0]], problem.pictures)
        has_one_place = PLACE.findall(template) == [""]
        (template,) = (
            [PLACE.sub(opening[0], template)] if has_one_place else placed([template], 0, shown, problem.origin)
        )
    elif run_has_images or problem.pictures or layout.image_column:
        template = PLACE.sub("", template)
    if layout.options.fields:
        names, written = template_columns(template), layout.options.written(values)
        listed = [*PLACEHOLDERS, *(layout.options.columns if len(layout.options.fields) == 1 else [])]
        values |= {name: written for name in names if find_column(name, listed)}
        is_placed = any(
            find_column(name, [*listed, *layout.options.columns]) for name in names - {*(layout.prompt_field or ())}
        )
        is_there = bool(written) and lists(text, str(written))
        if not (is_placed or is_there or written) and any(value_at(values, field) for field in layout.options.fields):
            raise InputError(
                f"{problem.origin}: the options in `{layout.options.columns[0]}` cannot be read. Write them as a list "
                "in JSON, or in columns A, B, C and so on."
            )
        if written and not (is_placed or is_there):
            text, template = (
                (text, f"{template}\n{{choices}}") if layout.is_templated else (f"{text}\n{written}", template)
            )
            values["choices"] = written
    try:
        return fill_template(template, values | dict.fromkeys(["prompt", *(layout.prompt_field or ())[:1]], text))
    except KeyError as error:
        raise InputError(f"{problem.origin} has no value for {error}, which data.prompt_template needs.") from None
