"""What passes between the driver and an episode's process. It imports nothing heavy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]  # with a `role` and a `content`, as chat templates take it

AGENT = "agent"  # the form of all that talks to the endpoint
BUILT_IN_TOOLS = ("calculator", "python")
TAKEN_FOR_TRL = (
    "A class without `step`, or with `get_reward`, is taken to be in TRL's form, whose public methods are tools. "
    "If its `step` should get the model's text, set environment.form to own."
)
TOOL_CONFIG_SUFFIXES = (".yaml", ".yml")  # of the file in which verl lists its tools


@dataclass(frozen=True)
class Description:
    """What a loaded environment offers and asks for."""

    form: str  # how it is called
    tools: list[dict[str, Any]]  # JSON schemas, as chat templates take them
    reads_text: bool  # whether it answers a turn that calls no tool. If not, such a turn ends the episode.
    gives_reward: bool
    needs: tuple[str, ...] = ()  # the columns that an episode cannot start without. "answer" is the row's answer.
    reads: tuple[str, ...] = ()  # all the columns that it asks for by name
    reads_row: bool = False  # whether it is given the others too

    @property
    def may_reward(self) -> bool:
        """Only an agent's result tells whether it gives one, unless its annotation does."""
        return self.gives_reward or self.form == AGENT


@dataclass(frozen=True)
class Start:
    """The problem that an episode is played on."""

    messages: list[Message]  # the row's prompt as a chat, with the system prompt, examples and prompt template
    prompt: str | list[Message] | None  # as in the data
    answer: Any
    columns: Mapping[str, Any]
    group_seed: int  # for what `reset` draws, so that a group's episodes get the same problem
    seed: int  # for what is drawn afterwards


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # why the call is malformed, in words for the model


@dataclass(frozen=True)
class Action:
    """One turn of the policy."""

    text: str  # all that it wrote, without the stop token
    calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    """The environment's answer to a turn. Each tool call gets one message, with the role `tool` and a `name`."""

    messages: list[Message]
    reward: float | None = None
    done: bool = False
    tool_errors: int = 0  # the calls that were malformed, named no tool, or raised
    cut_observations: int = 0  # the messages that were cut to a number of characters, before any count of tokens


@dataclass(frozen=True)
class Ending:
    reward: float | None = None  # what the environment gives at the end, besides its replies' rewards
    snapshot: bytes | None = None  # the pickled environment, if a reward asks for it


@dataclass(frozen=True)
class Result:
    """What an agent has returned. With neither a text nor a reward, its last turn is its answer."""

    completion: str | None = None
    reward: float | None = None
    line: str | None = None  # in their place: the last line that a program has printed
    extras: dict[str, float] = field(default_factory=dict)  # further numbers, which are logged


def plain_copy(value: Any, text: Callable[[str], str] = str, depth: int = 20) -> Any:
    """The value in the types of JSON, and tuples. Anything else, and each text, is put through `text`."""
    if isinstance(value, dict) and depth:
        return {text(str(key)): plain_copy(item, text, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth:
        return (list if isinstance(value, list) else tuple)(plain_copy(item, text, depth - 1) for item in value)
    return (
        value if type(value) in (type(None), bool, int, float) else text(str(value).encode(errors="replace").decode())
    )
