"""One entry of a config's `rewards` list: what all have in common, and an entry for a user's own."""

import os
import re
import sys
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_serializer, field_validator, model_validator

from rewards.secret_fields import leaves, lies_in

ENTRY_POINTS = "grpo.rewards"
OBJECT_MARK = "<python object>"


def timeout_field(seconds: float) -> Any:
    return Field(seconds, gt=0, le=10**6, description="Seconds for one call, not counting its time in the queue.")


def workers_field(count: int | None) -> Any:
    return Field(count, ge=1, description="The most processes that run it. `null` is one for each core, up to 8.")


def start_timeout_field(seconds: float) -> Any:
    return Field(seconds, gt=0, le=10**6, description="Seconds for a process to load it.")


def batch_size_field(count: int) -> Any:
    return Field(count, ge=1, description="Samples in one call of a batch or async reward. A group is never divided.")


class RewardSettings(BaseModel):
    """One part of the reward. A sample's reward is the weighted sum of the parts."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
    implementation: ClassVar[str] = ""  # what makes a built-in from its settings, as module:name

    name: str | None = Field(
        None, description="A built-in reward, or an installed package's `grpo.rewards` entry point."
    )
    weight: float = Field(1.0, description="Its factor in the sum. At 0 it is only logged.")
    label: str | None = Field(
        None, pattern=r"^[\w.-]+$", description="Its name in the metrics. By default, the reward's own name."
    )
    require_finished: bool = Field(
        False, description="A sample that ran into the token limit gets 0, or its batch's worst if that is worse."
    )
    on_failure: float | Literal["worst", "unscored", "stop"] = Field(
        "worst", description="What a sample gets if the reward [fails](rewards.md#failures) on it. Also a number."
    )
    max_failure_rate: float = Field(
        0.5, ge=0, le=1, description="A larger share of failures in 3 batches running stops the run. 1 never does."
    )
    timeout: float = timeout_field(30.0)
    start_timeout: float = start_timeout_field(120.0)
    memory_gib: float = Field(2.0, gt=0, le=10**6, description="What a process may allocate once it has loaded.")
    workers: int | None = workers_field(None)
    batch_size: int = batch_size_field(64)

    @field_validator("on_failure", mode="before")
    @classmethod
    def _one_message(cls, value: Any) -> Any:
        finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
        if not finite and value not in ("worst", "unscored", "stop"):
            raise ValueError(f"must be a number, worst, unscored or stop, but is {value!r}")
        return value

    @property
    def title(self) -> str:
        return self.label or str(self.name)

    def arguments(self) -> dict[str, Any]:
        """What the reward's class is made with."""
        return self.model_dump(exclude=set(RewardSettings.model_fields))

    def secret_fields(self) -> list[str]:
        """The dotted keys of this entry whose values are kept out of the run folder."""
        return []


class OwnSettings(RewardSettings):
    """A function or class of your own."""

    function: Any = Field(None, description="`file.py:name` or `module:name`. From Python, also the object itself.")
    form: Literal["auto", "sample", "trl", "verl", "verl_batch", "openrlhf"] = Field(
        "auto", description="How it is called. `auto` goes by its parameters' names."
    )
    settings: dict[str, JsonValue] = Field(
        {}, description="Keyword arguments for a class or a factory, or for each call of a function."
    )
    secrets: list[str] = Field(
        [],
        description="The keys of `settings` that are [kept out of the run folder](resume.md#secrets-and-remote-code).",
    )

    @field_validator("function")
    @classmethod
    def _usable(cls, function: Any) -> Any:
        if isinstance(function, str) and function.startswith(OBJECT_MARK):
            raise ValueError("this reward was a Python object. Pass it to grpo.train again, or name its file here")
        named = isinstance(function, str) and re.fullmatch(r".+:[^\W\d][\w.]*", function)
        if not (named or function is None or callable(function)):
            raise ValueError(f"must be file.py:name or module:name, but is {function!r}")
        return function

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.name is None) == (self.function is None):
            raise ValueError("give exactly one of name (a built-in) and function (your own)")
        for name in self.secrets:
            values = [value for place, value in leaves(self.settings) if lies_in(place, name)]
            if not values and name not in self.settings:
                raise ValueError(f"secrets names {name!r}, and `settings` has: {', '.join(self.settings) or 'no keys'}")
            if not all(value is None or isinstance(value, str) for value in values):
                raise ValueError(f"secrets names {name!r}, which must hold only texts. Put its value in quotes")
        return self

    @field_serializer("function")
    def _as_text(self, function: Any) -> str | None:
        """An object is saved as the place that it can be loaded from, if there is one."""
        if not callable(function):
            return function
        module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
        if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not function:
            return f"{OBJECT_MARK}:{self.title}"
        file = getattr(module, "__file__", None) or ""
        return f"{os.path.abspath(file) if file.endswith('.py') else module.__name__}:{name}"

    @property
    def title(self) -> str:
        if not callable(self.function):
            return self.label or self.name or self.function.rpartition(":")[2]
        inner = getattr(self.function, "func", self.function)  # of a functools.partial
        return self.label or getattr(inner, "__name__", type(inner).__name__).strip("<>")

    def arguments(self) -> dict[str, Any]:
        return dict(self.settings)

    def secret_fields(self) -> list[str]:
        return [f"settings.{name}" for name in self.secrets]
