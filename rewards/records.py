"""What a reward sees, what it gives, and how it fails."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# What a reward of our own form may ask for by name, besides the data's columns.
FIELDS = ("completion", "completion_ids", "finished", "prompt", "answer", "rendered_prompt")
# How a setting names an environment variable: ${NAME}.
VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")


@dataclass(frozen=True)
class RewardInput:
    """One completion of one prompt."""

    completion: str
    completion_ids: tuple[int, ...]
    finished: bool
    prompt: str | list[dict[str, Any]] | None  # as in the data, before any template
    answer: Any
    columns: Mapping[str, Any]
    plain_completion: str  # without any special token, as TRL and verl decode it
    rendered_prompt: str  # what the model read
    transcript: str  # that and the completion, with its stop token, as OpenRLHF decodes it
    origin: str  # the file and row, for messages
    rewards: tuple[str, ...]  # the labels of those that score it
    seed: int = 0


@dataclass(frozen=True)
class Progress:
    steps_done: int = 0
    steps: int = 1


@dataclass(frozen=True)
class Signature:
    """What a loaded reward asks for, in the names of `RewardInput` and of the data's columns."""

    form: str
    needs: tuple[str, ...]
    wants: tuple[str, ...]  # those, and the ones that it can do without
    wants_all: bool
    together: bool  # whether it gains from several samples in one call
    gold: str | None  # what it can check at load
    gold_advice: str = ""  # what to do about golds that it cannot read
    batched: bool = False  # whether one call of its function scores several samples, and so fails for all of them


@dataclass(frozen=True)
class Outcome:
    """What one reward made of one sample."""

    value: float | None = None
    extras: dict[str, float] = field(default_factory=dict)
    failure: str | None = None  # exception, value, timeout, memory or crash
    detail: str = ""
    texts: dict[str, str] = field(default_factory=dict)  # what it said beside its score


@dataclass(frozen=True)
class Score:
    total: float | None  # None is unscored
    parts: dict[str, float | None]  # before weighting
    extras: dict[str, float] = field(default_factory=dict)  # as LABEL/NAME
    failures: dict[str, str] = field(default_factory=dict)  # by label: the kind, and a line on the cause
    texts: dict[str, str] = field(default_factory=dict)  # as LABEL/NAME. They may hold secrets.


class RewardSetupError(ValueError):
    """A reward cannot be loaded, or cannot work on this data."""


class RewardError(RuntimeError):
    """A reward has failed too often for the run to go on."""


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name, else the only one that differs from it just in case, spaces or hyphens."""

    def plain(text: str) -> str:
        return "_".join(text.casefold().replace("-", " ").split())

    close = [column for column in columns if plain(column) == plain(name)]
    return name if name in close else close[0] if len(close) == 1 else None
