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
    FieldPath,
    Messages,
    field_name,
    find_field,
    is_prompt,
    non_text_part,
    read_content,
    value_at,
)
from grpo.data.numbers import narrow_float_type, refuse_unclear_commas, shortest_decimal, with_decimal_point
from grpo.data.options import PLACEHOLDERS, Options, find_options, has_letters, lists
from grpo.data.pictures import (
    PLACE,
    Picture,
    PictureReader,
    Pictures,
    find_image_column,
    listed,
    pictures_in,
    placed,
    with_marked_parts,
)
from grpo.data.spool import Spool
from grpo.data.tables import Row, Table
from grpo.data.template import check_template, fill_template, template_columns
from grpo.data.verifiers import Verifiers, find_verifiers
from grpo.errors import InputError, logger
from rewards.environments.pool import Environment
from rewards.environments.records import Description
from rewards.image_marks import MARK
from rewards.records import ENVIRONMENT, find_column
from rewards.scorer import Scorer
from rewards.user_code import UserCode

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # an unpaired surrogate
OPENING_MARKS = re.compile(f"(?:{MARK.pattern})+")
NO_PICTURES: Pictures = MappingProxyType({})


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
    environment: Environment | None = None  # the one that these are played in
    is_rewarded: bool = True  # whether a reward with a weight scores them; only a run with a teacher can do without
    verifiers: Verifiers = Verifiers()  # noqa: RUF009 (it is a tuple)
    options: Options = Options()  # noqa: RUF009
    is_templated: bool = False  # whether the template makes the whole prompt, as no column holds one
    images: PictureReader | None = None

    @property
    def image_column(self) -> str | None:
        return self.images.column if self.images else None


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
    if _is_conversation(layout.prompt_field) and any(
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


def find_layout(
    table: Table, source: Source, code: UserCode, needs_prompt: bool = True, is_scored: bool = True
) -> TableLayout:
    """Worked examples are not scored, so they need none of the columns that the rewards read."""
    scorer, played = code.scorer, environment_of(source, code.environments)
    environment = played.description if played else None
    labels = _labels(source, scorer, environment)
    signatures = list(scorer.signatures(labels).values()) if is_scored else []
    has_reset = bool(played and played.settings.may_set_the_task)  # which may write the whole first message
    shown = template_columns(source.prompt_template or "")
    images = find_image_column(table, source)
    if images and find_column(images, shown):
        raise InputError(
            f"data.prompt_template has {{{images}}}, which would show the model a text in place of the image. Write "
            "<image> there or, if the text is meant, set data.image_field to false."
        )
    can_template = (
        bool(shown or (images and source.prompt_template)) and "prompt" not in shown and not source.prompt_field
    )
    prompt = find_field(
        table, source, "prompt_field", needs_prompt and not has_reset and not can_template, needs_prompt
    )
    is_templated = can_template and not prompt and (needs_prompt or all(find_column(n, table.columns) for n in shown))
    if needs_prompt and not prompt and not is_templated:
        logger.warning(
            f"{table.name} has no prompt, so the model reads only what the environment gives it. If a column "
            "should be shown to it, name that as data.prompt_field."
        )
    needed = any("answer" in s.needs for s in signatures) and not _is_conversation(prompt)
    # A reward that asks for `solution` as a column need not be told which column the answer is.
    used = any("answer" in s.wants for s in signatures)
    used |= environment is not None and ("answer" in environment.needs or environment.form in ("skyrl", "openrlhf"))
    answer = find_field(table, source, "answer_field", needed, used and is_scored)
    if (
        answer
        and answer[0].casefold() == "target"
        and find_column("target", shown)
        and not (used or source.answer_field)
    ):
        answer = None  # as in Countdown, it is part of the question
    if is_scored:
        scorer.check_columns(labels, table.columns, table.name)
    built_in = {reward.name for label, reward in scorer.settings.items() if label in labels}
    options = find_options(table, prompt, answer, "multiple_choice" in built_in)
    if source.prompt_template is not None and (prompt or is_templated):
        columns = {*table.columns, *(name for name in PLACEHOLDERS if options.fields)}
        check_template(
            source.prompt_template, columns, prompt[0] if prompt else None, answer[0] if answer else "answer"
        )
    if is_scored and answer and source.decimal_comma is None and "math" in built_in:
        refuse_unclear_commas(table, answer[0])
    narrow = narrow_float_type(table.schema, answer[0]) if answer else None
    is_arrow, fetches = table.schema is not None, bool(source.fetch_images)
    weights = {label: reward.weight for label, reward in scorer.settings.items()}
    weights |= {ENVIRONMENT: played.settings.weight} if played else {}
    is_rewarded = any(weights[label] for label in labels)
    deciding = [label for label in labels if label != ENVIRONMENT or (environment and environment.gives_reward)]
    verifiers = find_verifiers(
        scorer, deciding or labels, table.columns, answer or (prompt if _is_conversation(prompt) else None)
    )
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
        played,
        is_rewarded,
        verifiers,
        options,
        is_templated,
        None if source.image_field is False else PictureReader(images, table.folder, Spool(source), fetches),
    )


def environment_of(source: Source, environments: list[Environment]) -> Environment | None:
    """A source's own environment takes the place of the config's."""
    if source.environment is None:
        return next((each for each in environments if each.key == ENVIRONMENT), None)
    return next(each for each in environments if each.settings == source.environment)


def _labels(source: Source, scorer: Scorer, environment: Description | None) -> tuple[str, ...]:
    labels = tuple(source.rewards or scorer.settings)
    if environment is None:
        return labels
    if environment.may_reward:
        return tuple(dict.fromkeys([*labels, ENVIRONMENT]))
    return tuple(label for label in labels if label != ENVIRONMENT)


def _check_environment(layout: TableLayout, description: Description) -> None:
    """Refuses data on which no episode could start."""
    has_answer = layout.answer_field or _is_conversation(layout.prompt_field)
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
    if _is_conversation(layout.prompt_field) and _has_reply(content):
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
