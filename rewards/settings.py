"""The entries of a config's `rewards` list: the common keys, those of each built-in, and which hold secrets."""

import difflib
import keyword
import re
import sys
from importlib.metadata import entry_points
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_serializer, field_validator, model_validator

from rewards.code_names import check_source, object_name, saved_name
from rewards.marks import Experiment, Nothing, Unknown
from rewards.secret_fields import check_secrets, is_written_out, url_credentials

ENTRY_POINTS = "grpo.rewards"


def _timeout(seconds: float) -> Any:
    return Field(seconds, gt=0, le=10**6, description="Seconds for one call, not counting its time in the queue.")


def _workers(count: int | None) -> Any:
    return Field(count, ge=1, description="The most processes that run it. `null` is one for each core, up to 8.")


def _start_timeout(seconds: float) -> Any:
    return Field(seconds, gt=0, le=10**6, description="Seconds for a process to load it.")


def _batch_size(count: int) -> Any:
    meaning = "Samples in one call of a batch or async reward. Only `http` and `judge` divide a group."
    return Field(count, ge=1, description=meaning)


class PartSettings(BaseModel):
    """What a reward and an environment have in common. A sample's reward is the weighted sum of such parts."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    weight: Experiment[float] = Field(1.0, description="Its factor in the sum. At 0 it is only logged.")
    on_failure: Experiment[float | Literal["worst", "unscored", "stop"]] = Field(
        "worst", description="What a sample gets if it [fails](rewards.md#failures) on that. Also a number."
    )
    max_failure_rate: Nothing[float] = Field(
        0.5, ge=0, le=1, description="A larger share of failures in 3 batches running stops the run. 1 never does."
    )
    timeout: Unknown[float] = _timeout(30.0)
    start_timeout: Nothing[float] = _start_timeout(120.0)
    memory_gib: Unknown[float] = Field(
        2.0, gt=0, le=10**6, description="What a process may allocate once it has loaded."
    )

    @field_validator("on_failure", mode="before")
    @classmethod
    def _check_on_failure(cls, value: Any) -> Any:
        """Gives one message, where pydantic would give one for each member of the union."""
        finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
        if not finite and value not in ("worst", "unscored", "stop"):
            raise ValueError(f"must be a number, worst, unscored or stop, but is {value!r}")
        return value

    def secret_fields(self) -> list[str]:
        """The dotted keys of this part whose values are kept out of the run folder."""
        return []


class WithOwnSettings(PartSettings):
    """A part that is the user's code, and takes free-form settings."""

    settings: Experiment[dict[str, JsonValue]] = Field(
        {}, description="Keyword arguments for a class or a factory, or for each call of a reward function."
    )
    secrets: Nothing[list[str]] = Field(
        [], description="The keys of `settings` that are [kept out of the run folder](runs.md#secrets-and-remote-code)."
    )

    @model_validator(mode="after")
    def _check_secrets(self) -> Self:
        check_secrets(self.secrets, self.settings)
        return self

    def secret_fields(self) -> list[str]:
        return [f"settings.{name}" for name in self.secrets]


class RewardSettings(PartSettings):
    """One part of the reward. A sample's reward is the weighted sum of the parts."""

    implementation: ClassVar[str] = ""  # a built-in's class or factory in `rewards.builtin`, as module:name

    name: Experiment[str | None] = Field(
        None, description="A built-in reward, or an installed `grpo.rewards` entry point."
    )
    label: Experiment[str | None] = Field(
        None, pattern=r"^[\w.-]+$", description="Its name in the metrics. By default, the reward's own name."
    )
    require_finished: Experiment[bool] = Field(
        False, description="A sample that ran into the token limit gets 0, or its batch's worst if that is worse."
    )
    workers: Nothing[int | None] = _workers(None)
    batch_size: Experiment[int] = _batch_size(64)

    @property
    def title(self) -> str:
        return self.label or str(self.name)

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for the reward's class, factory or function."""
        return self.model_dump(exclude=set(RewardSettings.model_fields))


class OwnSettings(WithOwnSettings, RewardSettings):
    """A function or class of your own."""

    function: Experiment[Any] = Field(
        None, description="`file.py:name` or `module:name`. From Python, also the object itself."
    )
    form: Experiment[Literal["auto", "sample", "trl", "verl", "verl_batch", "openrlhf"]] = Field(
        "auto", description="How it is called. `auto` goes by its parameters' names."
    )

    @field_validator("function")
    @classmethod
    def _check_function(cls, function: Any) -> Any:
        return check_source(function)

    @model_validator(mode="after")
    def _check_entry(self) -> Self:
        if (self.name is None) == (self.function is None):
            raise ValueError("give exactly one of name (a built-in) and function (your own)")
        return self

    @field_serializer("function")
    def _serialize_function(self, function: Any) -> str | None:
        return saved_name(function, self.title) if callable(function) else function

    @property
    def title(self) -> str:
        if not callable(self.function):
            return self.label or self.name or self.function.rpartition(":")[2]
        return self.label or object_name(self.function)

    def arguments(self) -> dict[str, Any]:
        return dict(self.settings)


class Math(RewardSettings):
    implementation = "math_reward:Math"
    timeout: Unknown[float] = _timeout(5.0)
    require_box: Experiment[bool] = Field(False, description="Score 0 without a `\\boxed{}` answer.")


class _TextReward(RewardSettings):
    # These are so fast that one process is enough.
    timeout: Unknown[float] = _timeout(5.0)
    workers: Nothing[int | None] = _workers(1)


class ExactMatch(_TextReward):
    implementation = "text:ExactMatch"
    ignore_case: Experiment[bool] = Field(False, description="Upper and lower case are the same.")


class Format(_TextReward):
    implementation = "text:Format"
    think_tag: Experiment[str] = Field("think", pattern=r"^\w+$", description="The tag around the reasoning.")
    answer_tag: Experiment[str | None] = Field(
        "answer", pattern=r"^\w+$", description="The tag around the answer. With `null`, the answer has none."
    )


class Regex(_TextReward):
    implementation = "text:Regex"
    pattern: Experiment[str] = Field(description="A Python regular expression, in which `.` also matches a line break.")
    full_match: Experiment[bool] = Field(
        False, description="It must match the whole completion, outer white space aside."
    )
    compare: Experiment[bool] = Field(
        False, description="Its last match (its first group, if it has one) must be the answer."
    )
    ignore_case: Experiment[bool] = Field(False, description="Upper and lower case are the same.")

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from error
        return pattern


class MultipleChoice(_TextReward):
    implementation = "multiple_choice:MultipleChoice"
    letters: Experiment[str] = Field("ABCDEFGHIJ", pattern=r"^[A-Z]{2,}$", description="The options' letters.")
    first_index: Experiment[Literal[0, 1] | None] = Field(
        None, description="If golds are numbers: that of the first option."
    )


class Length(_TextReward):
    implementation = "text:length"
    limit: Experiment[int] = Field(ge=1, description="The length at which it reaches 0.")
    free: Experiment[int] = Field(0, ge=0, description="The length up to which it is 1.")
    unit: Experiment[Literal["tokens", "characters"]] = Field("tokens", description="What is counted.")


class Repetition(_TextReward):
    implementation = "text:repetition"
    ngram: Experiment[int] = Field(3, ge=1, description="The length of the runs that are compared.")
    unit: Experiment[Literal["words", "tokens"]] = Field(
        "words", description="Use `tokens` for a script without spaces."
    )


class ReasoningGym(RewardSettings):
    implementation = "gym:ReasoningGym"


class RewardModel(RewardSettings):
    implementation = "reward_model:RewardModel"
    timeout: Unknown[float] = _timeout(300.0)
    start_timeout: Nothing[float] = _start_timeout(3600.0)
    memory_gib: Unknown[float] = Field(
        16.0, gt=0, le=10**6, description=RewardSettings.model_fields["memory_gib"].description
    )
    workers: Nothing[int | None] = _workers(1)
    batch_size: Experiment[int] = _batch_size(8)
    model: Experiment[str] = Field(min_length=1, description="A sequence classifier's hub id or folder.")
    device: Experiment[str] = Field("cpu", description="Where it runs, such as `cuda:3`.")
    dtype: Experiment[Literal["float32", "bfloat16"]] = Field("float32", description="Of its weights and arithmetic.")
    output: Experiment[str | None] = Field(
        None, description="If it has several labels: the one whose probability is the reward."
    )


class Http(RewardSettings):
    implementation = "endpoint:Endpoint"
    timeout: Unknown[float] = _timeout(120.0)
    workers: Nothing[int | None] = _workers(1)
    batch_size: Experiment[int] = _batch_size(16)
    url: Unknown[str] = Field(
        pattern=r"^(https?://|\$\{)", description="Where each sample is posted. Its login and query are secret."
    )
    headers: Unknown[dict[str, str]] = Field(
        {}, description="Such as `{Authorization: 'Bearer ${MY_KEY}'}`. They are secret."
    )
    request_timeout: Unknown[float] = Field(20.0, gt=0, description="Seconds for one request.")
    retries: Nothing[int] = Field(
        3, ge=0, le=20, description="After a time-out, a lost connection, or status 429 or 5xx."
    )

    def secret_fields(self) -> list[str]:
        url_has_secret = any(map(is_written_out, url_credentials(self.url)))
        return ["headers", "url"] if url_has_secret else ["headers"]


class Judge(Http):
    implementation = "judge:Judge"
    form: ClassVar[str] = "chat"
    timeout: Unknown[float] = _timeout(600.0)
    url: Unknown[str] = Field(
        pattern=r"^(https?://|\$\{)", description="An OpenAI-compatible server, such as `http://localhost:8000/v1`."
    )
    request_timeout: Unknown[float] = Field(120.0, gt=0, description="Seconds for one request.")
    model: Experiment[str] = Field(min_length=1, description="The name under which that server offers the judge.")
    rubric: Experiment[str] = Field(
        pattern=r"\S", description="What the judge is to look for, and what earns which score."
    )
    max_score: Experiment[int] = Field(
        10, ge=1, description="The judge scores from 0 to this. The reward is its score over this."
    )
    show: Experiment[list[str]] = Field(
        [], description="What else the judge sees of a row: `answer`, or other columns."
    )
    api_key: Unknown[str | None] = Field(None, description="Such as `'${JUDGE_KEY}'`. It is secret.")
    parameters: Experiment[dict[str, JsonValue]] = Field(
        {}, description="Fields of each request, on top of `{temperature: 0, max_tokens: 1024}`. `null` leaves one out."
    )

    @field_validator("show")
    @classmethod
    def _check_show(cls, names: list[str]) -> list[str]:
        for name in names:
            if name in ("prompt", "completion"):
                raise ValueError(f"the judge always sees the {name}. Remove it from the list")
            if not name.isidentifier() or keyword.iskeyword(name):
                raise ValueError(f"{name!r} is not a name that Python allows. Write a space or a hyphen as _")
        return list(dict.fromkeys(names))

    @field_validator("parameters")
    @classmethod
    def _check_parameters(cls, parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := parameters.keys() & {"model", "messages", "stream", "n"}:
            raise ValueError(f"the judge decides a request's {min(taken)!r} itself. Remove it")
        return parameters

    def secret_fields(self) -> list[str]:
        return [*super().secret_fields(), "api_key"]


class Code(RewardSettings):
    implementation = "code:Code"
    timeout: Unknown[float] = _timeout(300.0)
    tests_field: Experiment[str] = Field("tests", description="The column with the tests.")
    partial: Experiment[bool] = Field(
        False, description="Give the share of tests passed, instead of 1 for all and 0 otherwise."
    )
    packages: Experiment[list[str]] = Field(
        [], description="Installed packages that tests and programs may import, such as numpy."
    )
    time_limit: Experiment[float] = Field(
        5.0, gt=0, description="Seconds of processor time for one test. It may last 8 times that."
    )
    memory_limit_mib: Experiment[int] = Field(512, ge=64, description="For each process in the sandbox.")
    process_limit: Experiment[int] = Field(8, ge=1, description="The program's processes and threads.")
    output_limit_mib: Experiment[int] = Field(8, ge=1, description="For what it prints, and for all of its files.")


BUILT_INS: dict[str, type[RewardSettings]] = {
    "math": Math,
    "exact_match": ExactMatch,
    "format": Format,
    "regex": Regex,
    "multiple_choice": MultipleChoice,
    "length": Length,
    "repetition": Repetition,
    "reasoning_gym": ReasoningGym,
    "reward_model": RewardModel,
    "http": Http,
    "judge": Judge,
    "code": Code,
}


def spell_out_reward(entry: Any) -> Any:
    """Expands an entry that is only a name or a function into a mapping."""
    if callable(entry) or isinstance(entry, str):
        return {"function" if callable(entry) or ":" in entry else "name": entry}
    return entry


def parse_reward(entry: Any) -> RewardSettings:
    """Validates an entry with the settings class of the built-in that it names, or as a reward of the user's own."""
    if isinstance(entry, RewardSettings):
        return entry
    name = entry.get("name") if isinstance(entry, dict) and entry.get("function") is None else None
    if isinstance(name, str) and name in BUILT_INS:
        return BUILT_INS[name].model_validate({key: value for key, value in entry.items() if key != "function"})
    if isinstance(name, str) and name not in (installed := entry_points(group=ENTRY_POINTS).names):
        names = [*BUILT_INS, *sorted(installed)]
        nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)[0]
        raise ValueError(f"the name {name!r} is not one of {', '.join(names)}. The nearest is {nearest}")
    return OwnSettings.model_validate(entry)
