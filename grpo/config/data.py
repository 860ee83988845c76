"""The `data` section: the sources of rows, and how a row becomes a prompt."""

import codecs
import math
import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PrivateAttr,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from grpo.config import Section
from rewards.environments.settings import EnvironmentSettings
from rewards.marks import Files, Fixed, Nothing, Training

ARITHMETIC, CHAINS = "arithmetic", "arithmetic-chains"
PYTHON_ROWS = "<python rows>"  # the path of a source that was passed to grpo.train
GYM_PREFIX, TASKSET_PREFIX = "reasoning-gym:", "verifiers:"
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
FILE_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".arrow", ".xlsx")
_COMPRESSED = tuple(text + codec for text in TEXT_SUFFIXES for codec in (".gz", ".zst", ".bz2", ".xz"))


def file_suffix(name: str) -> str:
    """The suffix of a data file with that of its compression, such as `.jsonl.gz`. It is empty for other files."""
    return next((suffix for suffix in FILE_SUFFIXES + _COMPRESSED if name.lower().endswith(suffix)), "")


def _known_encoding(name: str | None) -> str | None:
    try:
        "".encode(codecs.lookup(name or "utf-8").name)
    except LookupError:
        raise ValueError(f"{name!r} is no text encoding. Examples are utf-8, cp1251 and shift_jis") from None
    return name


# The trainer passes these to `apply_chat_template` itself, or transformers would take them for its own options.
_TEMPLATE_OPTIONS = re.compile(
    r"messages|conversation|chat_template|add_generation_prompt|continue_final_message|tokenize|tokenizer_kwargs"
    r"|padding|truncation|max_length|return_(tensors|dict|assistant_tokens_mask)"
)


def check_template_kwargs(arguments: dict[str, Any]) -> dict[str, Any]:
    if taken := [name for name in arguments if _TEMPLATE_OPTIONS.fullmatch(name)]:
        raise ValueError(f"{taken[0]} is the trainer's to set, and is no variable of a template. Remove it")
    return arguments


def is_template_text(template: str) -> bool:
    """Whether `data.chat_template` is the template itself, and not a file's path."""
    return "{{" in template or "{%" in template


_CONDITION_FORMS = "a value, a list of values, or a mapping with any of min, max and matches"


def _check_conditions(conditions: dict[str, Any] | None) -> dict[str, Any] | None:
    """Checks `data.keep`, which maps each column to a condition on it."""
    for column, condition in (conditions or {}).items():
        if condition in ([], {}) or (isinstance(condition, list) and any(type(v) in (list, dict) for v in condition)):
            raise ValueError(f"the condition on {column} is {condition!r}. Give {_CONDITION_FORMS}")
        if isinstance(condition, dict):
            _check_rules(column, condition)
    return conditions


def is_rating(column: str) -> bool:
    """Whether the column says how hard the row is. A condition on it chooses only what is trained on."""
    return bool(re.search(r"(pass|solved?|success)[ _-]?rate|pass@\d|accuracy|difficulty", column, re.IGNORECASE))


def _check_rules(column: str, rules: dict[str, Any]) -> None:
    for name, value in rules.items():
        if name not in ("min", "max", "matches"):
            raise ValueError(f"the condition on {column} has the key {name!r}. Give {_CONDITION_FORMS}")
        if type(value) not in ((str,) if name == "matches" else (int, float)):
            raise ValueError(f"{column}.{name} must be {'a text' if name == 'matches' else 'a number'}, not {value!r}")
    if not rules.get("min", -math.inf) <= rules.get("max", math.inf):
        raise ValueError(f"{column}.min is above {column}.max, so no row would be kept. Swap them")
    try:
        re.compile(rules.get("matches", ""))
    except re.error as error:
        raise ValueError(f"{column}.matches is not a regular expression: {error}") from error


Encoding = Annotated[str | None, AfterValidator(_known_encoding)]
TemplateKwargs = Annotated[dict[str, JsonValue], AfterValidator(check_template_kwargs)]
ImageField = str | Literal[False] | None
Conditions = Annotated[dict[str, JsonValue] | None, AfterValidator(_check_conditions)]
# A source takes these settings from the `data` section, unless it gives its own.
INHERITED = (
    *("subset", "encoding", "decimal_comma", "prompt_field", "answer_field", "image_field", "fetch_images"),
    *("prompt_template", "system_prompt", "examples", "keep"),
)
_OVERRIDE = "Overrides the key of the same name under `data`, for this source."


class ArithmeticSettings(Section):
    """The built-in task `arithmetic`, which asks "What is a + b?"."""

    smallest: Fixed[int] = Field(2, ge=0)
    """The smallest a and b in the built-in task `arithmetic`, which asks "What is a + b?"."""
    largest: Fixed[int] = Field(30, le=999)
    """The largest a and b in that task."""
    eval_fraction: Fixed[float] = Field(0.15, gt=0, lt=1)
    """The fraction of that task's pairs of numbers that is held out for evaluation."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.smallest >= self.largest:
            raise ValueError("data.arithmetic.smallest must be below data.arithmetic.largest")
        return self


class ChainSettings(Section):
    """The `settings` of the built-in task `arithmetic-chains`. docs/data.md describes them."""

    steps: list[Annotated[int, Field(ge=1, le=100)]] = Field([2, 3], min_length=1)
    largest: int = Field(20, ge=2, le=10**9)
    size: int = Field(2000, ge=1, le=10**6)


class CurriculumSettings(Section):
    """Stops drawing the training prompts that the policy has learned."""

    retire_above: Training[float | None] = Field(None, ge=0, lt=1)
    """[Stop drawing a prompt](data.md#a-curriculum) once more than this share of its latest samples pass, such as 0.9.
    By default, no prompt is retired."""
    min_samples: Training[int] = Field(4, ge=1)
    """The fewest scored samples that a prompt is judged on. If a group has fewer, several groups are added up."""


class ExampleCall(Section):
    """A call of a tool in a few-shot example."""

    name: Fixed[str] = Field(min_length=1)
    """The tool's name."""
    arguments: Fixed[dict[str, JsonValue]] = Field({})
    """The arguments, by their names."""
    result: Fixed[str] = Field(coerce_numbers_to_str=True, strict=False)
    """What the tool answers. The tool is not run for an example."""


class Example(Section):
    """A few-shot example, which is shown before each prompt."""

    prompt: Fixed[str] = Field(min_length=1)
    """The example's question. `prompt_template` is applied to it, as to any other."""
    completion: Fixed[str] = Field(min_length=1)
    """The reply that the model is shown."""
    calls: list[ExampleCall] | None = None
    """Tool calls to show before the reply, one in each turn. A run without tools leaves them out."""


class Source(Section):
    """One place that rows come from: an entry of `data.train` or `data.eval`."""

    path: Fixed[Files[str]] = Field(min_length=1)
    """A file, a glob pattern, a folder, the id of a data set on the Hugging Face Hub, or a generated task."""
    label: Fixed[str | None] = Field(None, pattern=r"^[\w.-]+$")
    """The source's name in the metrics. By default, it is made from `path`."""
    weight: Fixed[float | None] = Field(None, gt=0)
    """The source's share of each step's prompts, relative to the other sources' weights. If no source has a weight, all
    their rows are pooled."""
    rewards: Fixed[list[str] | None] = Field(None, min_length=1)
    """The labels of the rewards that score this source. By default, all of them do."""
    settings: Fixed[dict[str, JsonValue]] = Field({})
    """The settings of `arithmetic-chains` or of a reasoning-gym task, such as `size`, or of a verifiers taskset."""
    subset: Fixed[str | None] = Field(None, description=_OVERRIDE)
    split: Fixed[str | None] = None
    """The split to read, in place of `data.train_split` or `data.eval_split`."""
    encoding: Fixed[Encoding] = Field(None, description=_OVERRIDE)
    decimal_comma: Fixed[bool | None] = Field(None, description=_OVERRIDE)
    prompt_field: Fixed[str | None] = Field(None, description=_OVERRIDE)
    answer_field: Fixed[str | None] = Field(None, description=_OVERRIDE)
    image_field: Fixed[ImageField] = Field(None, description=_OVERRIDE)
    fetch_images: Nothing[bool | None] = Field(None, description=_OVERRIDE)
    prompt_template: Fixed[str | None] = Field(None, description=_OVERRIDE)
    system_prompt: Fixed[str | None] = Field(None, description=_OVERRIDE)
    examples: list[Example] | None = Field(None, description=_OVERRIDE)
    keep: Fixed[Conditions] = Field(None, description=_OVERRIDE)
    chat_template_kwargs: Fixed[TemplateKwargs] = Field({})
    """Variables for the chat template. They are added to `data.chat_template_kwargs`, and override it."""
    environment: EnvironmentSettings | None = None
    """The tools or the environment of this source, in place of the whole top-level `environment` section."""
    _rows: Any = PrivateAttr(None)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.path == CHAINS:
            ChainSettings.model_validate(self.settings)
        elif self.path.startswith(TASKSET_PREFIX):
            if type(limit := self.settings.get("limit", 1)) is not int or limit < 1:
                raise ValueError(f"settings.limit is the most tasks to take, and must be at least 1, not {limit!r}")
        elif self.settings and not self.path.startswith(GYM_PREFIX):
            raise ValueError(f"only {CHAINS} and a {GYM_PREFIX} task have settings, besides a taskset. Remove them")
        return self

    @property
    def rows(self) -> Any:
        """The rows that were passed from Python, if any. They are not part of a saved config."""
        return self._rows

    def attach_rows(self, rows: Any) -> None:
        self._rows = rows

    @property
    def title(self) -> str:
        """The label, or else a name that is made from the path."""
        if self.path == PYTHON_ROWS:
            return self.label or "data"
        path = PurePath(self.path.removeprefix(GYM_PREFIX))
        if self.path.startswith(TASKSET_PREFIX):
            path = PurePath(self.path.removeprefix(TASKSET_PREFIX).removesuffix(".py").removesuffix("/__init__"))
        name = path.name[: len(path.name) - len(file_suffix(path.name))]
        return self.label or name.strip("*?-_.") or path.parent.name


def spell_out_sources(value: Any) -> list[Any]:
    """Expands the short forms: a path stands for a source, and one source for a list of them."""
    entries = value if isinstance(value, list) else [value]
    return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]


def as_written(sources: list[Source] | None) -> Any:
    """The reverse, for a saved config."""
    entries = [source.model_dump(exclude_defaults=True) for source in sources or []]
    if len(entries) == 1 and len(entries[0]) == 1:
        return entries[0]["path"]
    return entries or None


class DataSettings(Section):
    """Where the problems come from, and how they are turned into prompts."""

    train: list[Source]
    """The training data: a [source](data.md#sources), or a list of sources to mix. `grpo sft` needs none."""
    eval: list[Source] | None = Field(None, min_length=1)
    """The held-out data to evaluate on, written in the same way as `data.train`."""
    eval_fraction: Fixed[float | None] = Field(None, gt=0, lt=1)
    """Hold out this fraction of each training source for evaluation, in place of giving `data.eval`."""
    hold_out_by: Fixed[Literal["text", "numbers"]] = "text"
    """Whether two prompts count as [the same problem](data.md#evaluation) when they have the same text, or the same
    numbers. `data.eval_fraction` never puts one problem in both training and evaluation."""
    keep: Fixed[Conditions] = None
    """Use only [the rows that meet these conditions](data.md#keeping-some-rows). It maps columns to conditions."""
    shuffle: Fixed[bool] = True
    """Shuffle the training prompts anew for each pass over them."""
    subset: Fixed[str | None] = None
    """Which subset of a hub data set to read, such as `main`."""
    train_split: Fixed[str] = "train"
    """Which split of `data.train` to read, if it has several."""
    eval_split: Fixed[str] = "test"
    """Which split of `data.eval` to read, if it has several."""
    encoding: Fixed[Encoding] = None
    """The character encoding of a text file. By default, it is [guessed](data.md#text-files)."""
    decimal_comma: Fixed[bool | None] = None
    """Whether the comma in an answer such as `0,125` is [a decimal comma](data.md#numbers-as-answers)."""
    prompt_field: Fixed[str | None] = None
    """The column that holds the prompt, as a text or a list of chat messages. By default, it is
    [found](data.md#columns) by its name."""
    answer_field: Fixed[str | None] = None
    """The column that rewards receive as `answer`. Write `a.b` for the key `b` inside the column `a`. By default, it is
    found by its name."""
    image_field: Fixed[ImageField] = None
    """The column with the row's [images](data.md#images). By default, it is `image` or `images`. With `false`, the
    model is shown none, and rewards get that column as it is."""
    fetch_images: Nothing[bool] = False
    """Download the images that rows give as `http` or `https` addresses, as the data loads."""
    prompt_template: Fixed[str | None] = None
    """Text to put around the prompt, or around a chat's last user message, such as `Solve this. {prompt}`."""
    system_prompt: Fixed[str | None] = None
    """A system message for the rows that have none of their own."""
    examples: list[Example] | None = None
    """[Few-shot examples](data.md#few-shot-examples) to show before each prompt. Each is `{prompt: …, completion: …}`,
    and may show [tool calls](environments.md#few-shot-examples)."""
    chat_template: Fixed[Files[str | None]] = Field(None, min_length=1)
    """A chat template to use in place of the tokenizer's. Give a Jinja file, or the template's text."""
    chat_template_kwargs: Fixed[TemplateKwargs] = Field({})
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    chat: Fixed[bool | None] = None
    """Whether to apply the chat template. By default, it is applied if the tokenizer has one."""
    max_prompt_tokens: Fixed[int | None] = Field(None, ge=1)
    """A prompt with more tokens than this is dropped and reported, and never shortened. By default, the limit is the
    model's context length minus the longest completion allowed."""
    curriculum: CurriculumSettings = Field(default_factory=CurriculumSettings)
    arithmetic: ArithmeticSettings = Field(default_factory=ArithmeticSettings)

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _as_list(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return [] if info.field_name == "train" else None
        return spell_out_sources(value)

    @field_serializer("train", "eval")
    def _as_written(self, sources: list[Source] | None) -> Any:
        return as_written(sources)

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

    @property
    def has_held_out(self) -> bool:
        return bool(self.eval or self.eval_fraction)

    def sources(self, held_out: bool) -> list[Source]:
        """The training or evaluation sources, each with the inherited settings filled in and a unique label."""
        sources: list[Source] = []
        for source in (self.eval or []) if held_out else self.train:
            defaults = {name: getattr(self, name) for name in INHERITED if getattr(source, name) is None}
            shared = {name: rule for name, rule in (self.keep or {}).items() if not is_rating(name)}
            if held_out and source.keep is None:
                defaults["keep"] = shared or None
            elif self.eval_fraction and source.keep and all(map(is_rating, source.keep)):  # the split needs them
                defaults["keep"] = shared | source.keep
            taken = source.title in [other.label for other in sources]
            defaults["label"] = f"{source.title}-{len(sources)}" if taken else source.title
            defaults["split"] = source.split or (self.eval_split if held_out else self.train_split)
            defaults["chat_template_kwargs"] = self.chat_template_kwargs | source.chat_template_kwargs
            sources.append(source.model_copy(update=defaults))
        return sources
