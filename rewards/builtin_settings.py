"""The settings of each built-in reward, and the choice between them."""

import difflib
import re
from importlib.metadata import entry_points
from typing import Any, Literal

from pydantic import Field, field_validator

from rewards.secret_fields import is_written_out, url_credentials
from rewards.settings import (
    ENTRY_POINTS,
    OwnSettings,
    RewardSettings,
    batch_size_field,
    start_timeout_field,
    timeout_field,
    workers_field,
)


class Math(RewardSettings):
    implementation = "math_reward:Math"
    timeout: float = timeout_field(5.0)
    require_box: bool = Field(False, description="Score 0 without a `\\boxed{}` answer.")


class _Quick(RewardSettings):
    timeout: float = timeout_field(5.0)
    workers: int | None = workers_field(1)


class ExactMatch(_Quick):
    implementation = "text:ExactMatch"
    ignore_case: bool = Field(False, description="Upper and lower case are the same.")


class Format(_Quick):
    implementation = "text:Format"
    think_tag: str = Field("think", pattern=r"^\w+$", description="The tag around the reasoning.")
    answer_tag: str | None = Field(
        "answer", pattern=r"^\w+$", description="The tag around the answer. With `null`, the answer has none."
    )


class Regex(_Quick):
    implementation = "text:Regex"
    pattern: str = Field(description="A Python regular expression, in which `.` also matches a line break.")
    full_match: bool = Field(False, description="It must match the whole completion, outer white space aside.")
    compare: bool = Field(False, description="Its last match (its first group, if it has one) must be the answer.")
    ignore_case: bool = Field(False, description="Upper and lower case are the same.")

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from error
        return pattern


class MultipleChoice(_Quick):
    implementation = "multiple_choice:MultipleChoice"
    letters: str = Field("ABCDEFGHIJ", pattern=r"^[A-Z]{2,}$", description="The options' letters.")
    first_index: Literal[0, 1] | None = Field(None, description="If golds are numbers: that of the first option.")


class Length(_Quick):
    implementation = "text:length"
    limit: int = Field(ge=1, description="The length at which it reaches 0.")
    free: int = Field(0, ge=0, description="The length up to which it is 1.")
    unit: Literal["tokens", "characters"] = Field("tokens", description="What is counted.")


class Repetition(_Quick):
    implementation = "text:repetition"
    ngram: int = Field(3, ge=1, description="The length of the runs that are compared.")
    unit: Literal["words", "tokens"] = Field("words", description="Use `tokens` for a script without spaces.")


class ReasoningGym(RewardSettings):
    implementation = "gym:ReasoningGym"


class RewardModel(RewardSettings):
    implementation = "reward_model:RewardModel"
    timeout: float = timeout_field(300.0)
    start_timeout: float = start_timeout_field(3600.0)
    memory_gib: float = Field(16.0, gt=0, le=10**6, description=RewardSettings.model_fields["memory_gib"].description)
    workers: int | None = workers_field(1)
    batch_size: int = batch_size_field(8)
    model: str = Field(min_length=1, description="A sequence classifier's hub id or folder.")
    device: str = Field("cpu", description="Where it runs, such as `cuda:3`.")
    dtype: Literal["float32", "bfloat16"] = Field("float32", description="Of its weights and arithmetic.")
    output: str | None = Field(None, description="If it has several labels: the one whose probability is the reward.")


class Http(RewardSettings):
    implementation = "endpoint:Endpoint"
    timeout: float = timeout_field(120.0)
    workers: int | None = workers_field(1)
    batch_size: int = batch_size_field(16)
    url: str = Field(
        pattern=r"^(https?://|\$\{)", description="Where each sample is posted. Its login and query are secret."
    )
    headers: dict[str, str] = Field({}, description="Such as `{Authorization: 'Bearer ${MY_KEY}'}`. They are secret.")
    request_timeout: float = Field(20.0, gt=0, description="Seconds for one request.")
    retries: int = Field(3, ge=0, le=20, description="After a time-out, a lost connection, or status 429 or 5xx.")

    def secret_fields(self) -> list[str]:
        return ["headers", *["url"] * any(map(is_written_out, url_credentials(self.url)))]


class Code(RewardSettings):
    implementation = "code:Code"
    timeout: float = timeout_field(300.0)
    tests_field: str = Field("tests", description="The column with the tests.")
    partial: bool = Field(False, description="Give the share of tests passed, instead of 1 for all and 0 otherwise.")
    time_limit: float = Field(5.0, gt=0, description="Seconds for one test.")
    memory_limit_mib: int = Field(512, ge=64, description="For each process in the sandbox.")
    process_limit: int = Field(8, ge=1, description="The program's processes and threads.")
    output_limit_mib: int = Field(8, ge=1, description="For what it prints, and for all of its files.")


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
    "code": Code,
}


def spell_out_reward(entry: Any) -> Any:
    """An entry may be cut down to its name or its function."""
    if callable(entry) or isinstance(entry, str):
        return {"function" if callable(entry) or ":" in entry else "name": entry}
    return entry


def parse_reward(entry: Any) -> RewardSettings:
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
