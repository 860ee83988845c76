"""MERGED: The `data` section of a config.

The conditions of `data.keep`: a value, a list of values, or a mapping with `min`, `max` and `matches`.
"""

import codecs
import math
import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, PrivateAttr, field_serializer, field_validator, model_validator

from grpo.config import Section

FORMS = "a value, a list of values, or a mapping with any of min, max and matches"


def check_conditions(conditions: dict[str, Any] | None) -> dict[str, Any] | None:
    """Raises ValueError."""
    for column, condition in (conditions or {}).items():
        if condition in ([], {}) or (isinstance(condition, list) and any(type(v) in (list, dict) for v in condition)):
            raise ValueError(f"the condition on {column} is {condition!r}. Give {FORMS}")
        if isinstance(condition, dict):
            _check_rules(column, condition)
    return conditions


def _check_rules(column: str, rules: dict[str, Any]) -> None:
    for name, value in rules.items():
        if name not in ("min", "max", "matches"):
            raise ValueError(f"the condition on {column} has the key {name!r}. Give {FORMS}")
        if type(value) not in ((str,) if name == "matches" else (int, float)):
            raise ValueError(f"{column}.{name} must be {'a text' if name == 'matches' else 'a number'}, not {value!r}")
    if not rules.get("min", -math.inf) <= rules.get("max", math.inf):
        raise ValueError(f"{column}.min is above {column}.max, so no row would be kept. Swap them")
    try:
        re.compile(rules.get("matches", ""))
    except re.error as error:
        raise ValueError(f"{column}.matches is not a regular expression: {error}") from error


def meets(cell: Any, condition: Any) -> bool:
    """A number is the same in a CSV file, where it is a text. Raises ValueError if a bound meets what is no number."""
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
    """Of chat messages, what they say."""
    if isinstance(cell, list):
        return "\n".join(str(item.get("content") if isinstance(item, dict) else item) for item in cell)
    return str(cell)


ARITHMETIC = "arithmetic"
PYTHON_ROWS = "<python rows>"  # the path of a source that was passed to grpo.train
GYM_PREFIX = "reasoning-gym:"
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
FILE_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".arrow", ".xlsx")
_PACKED_SUFFIXES = tuple(text + packed for text in TEXT_SUFFIXES for packed in (".gz", ".zst", ".bz2", ".xz"))


def file_suffix(name: str) -> str:
    """Of a data file, with its compression: `.jsonl.gz`. It is empty for any other."""
    return next((suffix for suffix in FILE_SUFFIXES + _PACKED_SUFFIXES if name.lower().endswith(suffix)), "")


class ArithmeticSettings(Section):
    """The built-in task: "What is a + b?"."""

    smallest: int = Field(2, ge=0, description="The smallest a and b.")
    largest: int = Field(30, le=999, description="The largest a and b.")
    eval_fraction: float = Field(0.15, gt=0, lt=1, description="The share of pairs held out for evaluation.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.smallest >= self.largest:
            raise ValueError("data.arithmetic.smallest must be below data.arithmetic.largest")
        return self


def _known_encoding(name: str | None) -> str | None:
    try:
        "".encode(codecs.lookup(name or "utf-8").name)
    except LookupError:
        raise ValueError(f"{name!r} is no text encoding. Examples are utf-8, cp1251 and shift_jis") from None
    return name


# What the trainer passes to a chat template, and what transformers would take for an option of its own.
_TEMPLATE_OPTIONS = re.compile(
    r"messages|conversation|chat_template|add_generation_prompt|continue_final_message|tokenize|tokenizer_kwargs"
    r"|padding|truncation|max_length|return_(tensors|dict|assistant_tokens_mask)"
)


def check_template_kwargs(arguments: dict[str, Any]) -> dict[str, Any]:
    if taken := [name for name in arguments if _TEMPLATE_OPTIONS.fullmatch(name)]:
        raise ValueError(f"{taken[0]} is the trainer's to set, and is no variable of a template. Remove it")
    return arguments


def is_template_text(template: str) -> bool:
    """Or else it is a file's path."""
    return "{{" in template or "{%" in template


Encoding = Annotated[str | None, AfterValidator(_known_encoding)]
TemplateKwargs = Annotated[dict[str, JsonValue], AfterValidator(check_template_kwargs)]
Conditions = Annotated[dict[str, JsonValue] | None, AfterValidator(check_conditions)]
INHERITED = (
    *("subset", "encoding", "decimal_comma", "prompt_field", "answer_field"),
    *("prompt_template", "system_prompt", "examples", "keep"),
)
_OWN = "In place of `data`'s."


class Example(Section):
    """A worked example."""

    prompt: str = Field(min_length=1, description="Its question, which `prompt_template` wraps like any other.")
    completion: str = Field(min_length=1, description="The reply to show.")


class Source(Section):
    """One entry of a mix."""

    path: str = Field(min_length=1, description="A file, a pattern, a folder, a hub id or a generated task.")
    label: str | None = Field(
        None, pattern=r"^[\w.-]+$", description="Its name in the metrics. By default, from `path`."
    )
    weight: float | None = Field(
        None, gt=0, description="Its share of the prompts, against the others' weights. Without any, rows are pooled."
    )
    rewards: list[str] | None = Field(
        None, min_length=1, description="The labels of those that score it. By default, all."
    )
    settings: dict[str, JsonValue] = Field({}, description="A reasoning-gym task's own, such as `size`.")
    subset: str | None = Field(None, description=_OWN)
    split: str | None = Field(None, description=_OWN)
    encoding: Encoding = Field(None, description=_OWN)
    decimal_comma: bool | None = Field(None, description=_OWN)
    prompt_field: str | None = Field(None, description=_OWN)
    answer_field: str | None = Field(None, description=_OWN)
    prompt_template: str | None = Field(None, description=_OWN)
    system_prompt: str | None = Field(None, description=_OWN)
    examples: list[Example] | None = Field(None, description=_OWN)
    keep: Conditions = Field(None, description=_OWN)
    chat_template_kwargs: TemplateKwargs = Field({}, description="On top of `data`'s.")
    _rows: Any = PrivateAttr(None)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.settings and not self.path.startswith(GYM_PREFIX):
            raise ValueError(f"only a {GYM_PREFIX} task has settings. Remove them")
        return self

    @property
    def rows(self) -> Any:
        """Those that were passed from Python. They are no part of a saved config."""
        return self._rows

    def give(self, rows: Any) -> None:
        self._rows = rows

    @property
    def title(self) -> str:
        if self.path == PYTHON_ROWS:
            return self.label or "data"
        path = PurePath(self.path.removeprefix(GYM_PREFIX))
        name = path.name[: len(path.name) - len(file_suffix(path.name))]
        return self.label or name.strip("*?-_.") or path.parent.name


def spell_out_sources(value: Any) -> list[Any]:
    """A source may be cut down to its path, and a list to its only source."""
    return [{"path": e} if isinstance(e, str) else e for e in (value if isinstance(value, list) else [value])]


class DataSettings(Section):
    """Where the problems come from, and how they become prompts."""

    train: list[Source] = Field(min_length=1, description="A [source](data.md#sources), or a list of them to mix.")
    eval: list[Source] | None = Field(None, min_length=1, description="The same, for held-out evaluation.")
    eval_fraction: float | None = Field(
        None, gt=0, lt=1, description="In place of `data.eval`: the share of each training source to hold out."
    )
    hold_out_by: Literal["text", "numbers"] = Field(
        "text",
        description="What makes two prompts [the same problem](data.md#evaluation), which is then never on both sides.",
    )
    keep: Conditions = Field(
        None, description="Use only [the rows that meet these conditions](data.md#keeping-some-rows), by column."
    )
    shuffle: bool = Field(True, description="Shuffle each pass over the training prompts.")
    subset: str | None = Field(None, description="A hub data set's subset, such as `main`.")
    train_split: str = Field("train", description="The split of `data.train`, where it has several.")
    eval_split: str = Field("test", description="The split of `data.eval`, where it has several.")
    encoding: Encoding = Field(None, description="Of a text file. By default, [guessed](data.md#text-files).")
    decimal_comma: bool | None = Field(
        None, description="Whether an answer such as `0,125` has [a decimal comma](data.md#numbers-as-answers)."
    )
    prompt_field: str | None = Field(
        None, description="The column with a text, or a list of chat messages. By default, [found](data.md#columns)."
    )
    answer_field: str | None = Field(
        None, description="The column that rewards receive as `answer`; `a.b` reaches inside one. By default, found."
    )
    prompt_template: str | None = Field(
        None, description="Wraps the prompt, or a chat's last user message: `Solve this. {prompt}`."
    )
    system_prompt: str | None = Field(None, description="For rows that have no system message of their own.")
    examples: list[Example] | None = Field(
        None, description="[Worked examples](data.md#worked-examples) before each prompt: `{prompt: …, completion: …}`."
    )
    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file, or the template itself, in place of the tokenizer's."
    )
    chat_template_kwargs: TemplateKwargs = Field(
        {}, description="Variables for the chat template, such as `{enable_thinking: false}`."
    )
    chat: bool | None = Field(
        None, description="Whether to apply the chat template. By default, if the tokenizer has one."
    )
    max_prompt_tokens: int | None = Field(
        None,
        ge=1,
        description="Longer prompts are dropped and counted, never cut. By default, what the model's "
        "context leaves after the longest completion.",
    )
    arithmetic: ArithmeticSettings = Field(default_factory=ArithmeticSettings)

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return None if value is None else spell_out_sources(value)

    @field_serializer("train", "eval")
    def _as_written(self, sources: list[Source] | None) -> Any:
        entries = [source.model_dump(exclude_defaults=True) for source in sources or []]
        return entries[0]["path"] if [len(entry) for entry in entries] == [1] else entries or None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.chat is False and any(s.system_prompt is not None for s in self.sources(False) + self.sources(True)):
            raise ValueError(
                "data.system_prompt needs a chat template, but data.chat is false. Remove one, "
                "or put the text into data.prompt_template"
            )
        if self.chat is False and self.chat_template:
            raise ValueError("data.chat_template has no effect, as data.chat is false. Remove one")
        if self.eval and self.eval_fraction:
            raise ValueError("data.eval and data.eval_fraction both say what to evaluate on. Set one to null")
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("data.train gives only some of its sources a weight. Give each one, or none")
        return self

    def sources(self, held_out: bool) -> list[Source]:
        """With this section's settings filled in, and each with a label of its own."""
        sources: list[Source] = []
        for source in (self.eval or []) if held_out else self.train:
            defaults = {name: getattr(self, name) for name in INHERITED if getattr(source, name) is None}
            taken = source.title in [other.label for other in sources]
            defaults["label"] = f"{source.title}-{len(sources)}" if taken else source.title
            defaults["split"] = source.split or (self.eval_split if held_out else self.train_split)
            defaults["chat_template_kwargs"] = self.chat_template_kwargs | source.chat_template_kwargs
            sources.append(source.model_copy(update=defaults))
        return sources
