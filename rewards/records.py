"""The records and errors that the driver and the reward processes share. It imports nothing heavy."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewards.reasoning import without_reasoning

# What a reward of our own form may ask for by name, besides the data's columns.
# These are not for **kwargs, and a column of that name comes first.
BY_NAME_ONLY = ("rendered_prompt", "without_reasoning", "all_columns", "images")
FIELDS = ("completion", "completion_ids", "finished", "prompt", "answer", *BY_NAME_ONLY)
# The fields of `RewardInput` that take time to make. They are empty unless a reward reads them.
COSTLY_FIELDS = ("completion_ids", "plain_completion", "transcript", "environment")
# The label of the part of a score that an episode's environment gives.
ENVIRONMENT = "environment"
BUSY_STATUSES = (429, 502, 503, 529)  # of a server that is rate-limited, down or overloaded
# How a setting names an environment variable: ${NAME}.
VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")


@dataclass(frozen=True)
class RewardInput:
    """One completion of one prompt, with everything about it that a reward may ask for."""

    completion: str
    completion_ids: Any  # a tuple of integers for the reward; until it is sent, it may be an array
    finished: bool
    prompt: str | list[dict[str, Any]] | None  # as in the data, before any template
    answer: Any
    columns: Mapping[str, Any]
    plain_completion: str  # without any special token, as TRL and verl decode it. Of an episode, all of it
    rendered_prompt: str  # what the model read
    transcript: str  # the rendered prompt and the completion with its stop token, as OpenRLHF decodes them
    origin: str  # the file and row, for messages
    rewards: tuple[str, ...]  # the labels of the rewards that score it
    seed: int = 0
    reasoning_markers: tuple[str, str] | None = None  # the patterns that the tokenizer gives for them
    images: Sequence[Any] = ()  # all that the model was shown; in a reward's process, as Pillow images
    # The rest is for an episode, whose `completion` is its last turn.
    messages: list[dict[str, Any]] | None = None  # the whole conversation
    opening_length: int = 0  # how many of those messages came before the policy's first turn
    environment: Any = None  # the environment's snapshot; in a reward's process, the object that is restored from it
    environment_key: str | None = None  # which of the config's environments it was played in
    episode: "Outcome | None" = None  # the sum of the environment's rewards, or how the episode was lost

    @property
    def without_reasoning(self) -> str:
        return without_reasoning(self.completion, self.rendered_prompt, self.reasoning_markers)

    @property
    def all_columns(self) -> Mapping[str, Any]:
        """Also those that a field hides from a reward, such as a column `prompt` that is not the prompt."""
        return self.columns

    @property
    def lost(self) -> bool:
        return self.episode is not None and self.episode.failure is not None


@dataclass(frozen=True)
class Progress:
    """How far the run has come. A reward in TRL's form sees it as `trainer_state`."""

    steps_done: int = 0
    steps: int = 1


@dataclass(frozen=True)
class Signature:
    """What a loaded reward asks for, in the names of `RewardInput`'s fields and of the data's columns."""

    form: str  # how it is called: sample, trl, verl or openrlhf
    needs: tuple[str, ...]  # the names that it cannot be called without
    wants: tuple[str, ...]  # all the names that it asks for, optional ones included
    wants_all: bool  # whether it takes every column, as through **kwargs
    batched: bool = False  # whether one call of its function scores several samples, and so fails for all of them
    is_async: bool = False
    gold: str | None = None  # "answer", or the column, whose values it can check when the data loads
    gold_advice: str = ""  # what the user can do about golds that it cannot read
    costly: tuple[str, ...] = ()  # those of `COSTLY_FIELDS` that it reads

    @property
    def takes_many(self) -> bool:
        """Whether it is faster when its process is sent several samples at once."""
        return self.batched or self.is_async


@dataclass(frozen=True)
class Outcome:
    """The result of one reward for one sample."""

    value: float | None = None
    extras: dict[str, float] = field(default_factory=dict)  # the other numbers that it returned
    failure: str | None = None  # exception, value, timeout, memory or crash
    detail: str = ""  # the failure's traceback or cause
    texts: dict[str, str] = field(default_factory=dict)  # the texts that it returned
    excused: bool = False  # whether the sample cannot have caused the failure, as with a server's outage
    unfinished: bool = False  # an agent was stopped at a bound before it could give its reward


@dataclass(frozen=True)
class Score:
    """The result of all rewards for one sample."""

    total: float | None  # None if the sample is unscored
    parts: dict[str, float | None]  # each reward's value by its label, before weighting
    extras: dict[str, float] = field(default_factory=dict)  # as LABEL/NAME
    failures: dict[str, str] = field(default_factory=dict)  # by label: the kind, and a line on the cause
    texts: dict[str, str] = field(default_factory=dict)  # as LABEL/NAME. They may hold secrets.
    excused: frozenset[str] = frozenset()  # the labels of the parts that it lacks through no fault of its own
    ranks_last: bool = False  # whether a failure has put its total at or below those of the samples that were scored


class RewardSetupError(ValueError):
    """A reward cannot be loaded, or cannot work on this data."""


class ProcessLostError(Exception):
    """A call to the user's code has failed, and its process is gone. `failure` is a kind as in `Outcome`."""

    def __init__(self, failure: str, detail: str = "", was_signalled: bool = False) -> None:
        """`was_signalled` means that the process was killed or stopped, perhaps from outside."""
        super().__init__(failure, detail)
        self.failure, self.detail, self.was_signalled = failure, detail, was_signalled


class OutageError(Exception):
    """A reward's server did not look at the sample."""


class RewardError(RuntimeError):
    """A reward has failed too often for the run to go on."""


def written_out(messages: Iterable[Mapping[str, Any]]) -> str:
    """An episode's turns, calls and replies as one text, for where its tokens are not at hand."""
    lines: list[str] = []
    for message in messages:
        calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or [])
        lines += [*filter(None, [message.get("content")]), *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return "\n".join(lines)


def as_list(ids: Any) -> list[int]:
    """Python's own integers, also from an array, whose items would be numpy's."""
    return ids.tolist() if hasattr(ids, "tolist") else list(ids)


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name, else the only one that differs from it just in case, spaces or hyphens."""

    def normalised(text: str) -> str:
        return "_".join(text.casefold().replace("-", " ").split())

    close = [column for column in columns if normalised(column) == normalised(name)]
    if name in close:
        return name
    return close[0] if len(close) == 1 else None
