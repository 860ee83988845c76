"""Finds out what a table's columns hold, and checks them against the rewards and the environment."""

from dataclasses import dataclass
from typing import Any

from grpo.config.data import Source
from grpo.data.columns import FieldPath, field_name, find_field
from grpo.data.numbers import narrow_float_type, refuse_unclear_commas
from grpo.data.options import PLACEHOLDERS, Options, find_options
from grpo.data.picture_cells import PictureReader, find_image_column
from grpo.data.spool import Spool
from grpo.data.tables import Table
from grpo.data.template import check_template, template_columns
from grpo.data.verifiers import Verifiers, find_verifiers
from grpo.errors import InputError, logger
from rewards.environments.pool import Environment
from rewards.environments.records import Description
from rewards.records import ENVIRONMENT, find_column
from rewards.scorer import Scorer
from rewards.user_code import UserCode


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
    needed = any("answer" in s.needs for s in signatures) and not is_conversation(prompt)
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
        scorer, deciding or labels, table.columns, answer or (prompt if is_conversation(prompt) else None)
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


def is_conversation(field: FieldPath | None) -> bool:
    """A `messages` column holds the reply too, where a `prompt` column holds at most its beginning."""
    return field_name(field).casefold() == "messages"
