"""The forms in which an environment can be called: our own, TRL's, skyrl-gym's and OpenRLHF's.

An instance of a form lives in one episode's process. Its rewards are as the user's code gave them, and not yet checked.
"""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from rewards.environments.records import Message, Reply, Start
from rewards.environments.tools import Tool, as_text, awaited
from rewards.forms import SampleForm
from rewards.image_marks import MARK
from rewards.records import RewardSetupError


class Form:
    """The base of the forms. By itself it stands for tools without an environment."""

    name, reads_text, reads_row = "own", False, False

    def __init__(self, environment: Any = None) -> None:
        self.environment = environment

    @property
    def gives_reward(self) -> bool:
        return self.reads_text

    def tools(self) -> list[Tool]:
        return []

    def needs(self) -> tuple[str, ...]:
        return ()

    def reads(self) -> tuple[str, ...]:
        return ()

    def reset(self, start: Start) -> list[Message]:
        """Returns the whole opening conversation."""
        return start.messages

    def step(self, text: str) -> Reply:
        """Answers a turn that calls no tool."""
        return Reply([], done=True)

    def final_reward(self) -> Any:
        return None

    def close(self) -> None:
        if self.reads_text and hasattr(self.environment, "close"):  # in TRL's form, that method is a tool
            awaited(self.environment.close())

    def _require(self, *methods: str) -> None:
        for method in methods:
            if not callable(getattr(self.environment, method, None)):
                raise RewardSetupError(
                    f"{type(self.environment).__name__} has no method `{method}`, which the form {self.name} needs. "
                    "See docs/environments.md for the forms"
                )


class OwnForm(Form):
    """`reset` is optional and asks for columns by name. `step` returns (observation, reward, done)."""

    reads_text = True

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        self._require("step")
        self._reset = SampleForm(getattr(environment, "reset", lambda: None))
        self.reads_row = self._reset.takes_all

    def needs(self) -> tuple[str, ...]:
        return _required(self._reset, given=("prompt", "messages"))

    def reads(self) -> tuple[str, ...]:
        return tuple(p.name for p in self._reset.named if p.name not in ("prompt", "messages"))

    def reset(self, start: Start) -> list[Message]:
        own = {"prompt": start.prompt, "answer": start.answer, "messages": start.messages}
        first = awaited(self._reset.call_with(start.columns, own))
        if first is None or _are_messages(first):
            return first or start.messages
        if not (isinstance(first, str) or MARK.search(as_text(first))):
            raise TypeError(
                f"reset returned {reprlib.repr(first)}, and must return a text, an image, a list of messages or None"
            )
        return with_task(start.messages, as_text(first))

    def step(self, text: str) -> Reply:
        result = awaited(self.environment.step(text))
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TypeError(
                f"step returned {reprlib.repr(result)}, and must return (observation, reward, done). If it is a tool "
                "in TRL's form, set the environment's form to trl"
            )
        observation, reward, done = result
        if done not in (True, False, None):
            raise TypeError(f"step returned {reprlib.repr(done)} for done. The order is (observation, reward, done)")
        return Reply(observation if _are_messages(observation) else from_user(observation), reward, bool(done))


class TrlForm(Form):
    """`reset` gets the row, the public methods are tools, and `get_reward` may score the episode."""

    name = "trl"

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        self._require("reset")
        self._reset = SampleForm(environment.reset)
        self.reads_row = self._reset.takes_all

    @property
    def gives_reward(self) -> bool:
        return hasattr(self.environment, "get_reward")

    def tools(self) -> list[Tool]:
        # They are listed on the class, so that no property is evaluated.
        names = (name for name, _ in inspect.getmembers(type(self.environment), inspect.isfunction))
        public = (name for name in names if not name.startswith("_") and name not in ("reset", "get_reward"))
        return [Tool(getattr(self.environment, name)) for name in public]

    def needs(self) -> tuple[str, ...]:
        return _required(self._reset, given=("prompt",))

    def reads(self) -> tuple[str, ...]:
        return tuple(p.name for p in self._reset.named if p.name != "prompt")

    def reset(self, start: Start) -> list[Message]:
        row = dict(start.columns) if start.answer is None else {"answer": start.answer, **start.columns}
        own = {"prompt": start.prompt if isinstance(start.prompt, list) else start.messages}
        added = awaited(self._reset.call_with(row, own))
        if added is None:
            return start.messages
        return _with_question(start.messages, _question(start.messages) + as_text(added))

    def final_reward(self) -> Any:
        return awaited(self.environment.get_reward()) if self.gives_reward else None


class SkyRlForm(Form):
    """The environment is made from the row, so not before `reset`. Its `init` and `step` deal in messages."""

    name, reads_text, reads_row = "skyrl", True, True

    def __init__(self, factory: Callable[..., Any], settings: dict[str, Any], max_turns: int) -> None:
        from omegaconf import OmegaConf  # which skyrl-gym requires

        super().__init__()
        self.factory, self.config, self.max_turns = factory, OmegaConf.create(settings), max_turns

    def reset(self, start: Start) -> list[Message]:
        extras: dict[str, Any] = {"max_turns": self.max_turns, "extra_info": {}}
        if start.answer is not None:  # its environments compare texts, so a number would never be right
            extras["reward_spec"] = {
                "ground_truth": str(start.answer) if isinstance(start.answer, int | float) else start.answer
            }
        extras |= {name: cell for name, cell in start.columns.items() if cell is not None or name not in extras}
        self.environment = self.factory(env_config=self.config, extras=extras)
        return awaited(self.environment.init(start.messages))[0]

    def step(self, text: str) -> Reply:
        result = awaited(self.environment.step(text))
        return Reply(result["observations"] or [], result["reward"], bool(result["done"]))


class OpenRlhfForm(Form):
    """`reset` and `step` get and return mappings. OpenRLHF has one running text, whose pieces are messages here."""

    name, reads_text = "openrlhf", True

    def __init__(self, environment: Any) -> None:
        is_executor = hasattr(environment, "agent_instance_cls")
        super().__init__(environment.agent_instance_cls() if is_executor else environment)
        if hasattr(self.environment, "execute") and not hasattr(self.environment, "step"):
            raise RewardSetupError(
                f"{type(environment).__name__} runs the engine itself. Name a MultiTurnAgentExecutor, or its agent"
            )
        self._require("reset", "step")

    def reads(self) -> tuple[str, ...]:
        return ("answer",)

    def reset(self, start: Start) -> list[Message]:
        self.label = start.answer
        states = {"observation": _question(start.messages), "label": self.label}
        self.text = awaited(self.environment.reset(states))["observation"]
        return _with_question(start.messages, self.text)

    def step(self, text: str) -> Reply:
        states = {"observation_text": self.text, "action_text": text, "label": self.label}
        # An agent may set attributes of these parameters. Only the config decides how tokens are drawn.
        result = awaited(self.environment.step(states | {"sampling_params": SimpleNamespace()}))
        feedback, reward = result["environment_feedback"], result["rewards"]
        self.text += text + feedback
        return Reply(from_user(feedback), reward.item() if hasattr(reward, "item") else reward, bool(result["done"]))


def make_form(factory: Callable[..., Any] | None, form: str, settings: dict[str, Any], max_turns: int) -> Form:
    """Makes the environment, and wraps it in the named form. For "auto", its methods decide."""
    if factory is None:
        return Form()
    signature = inspect.signature(factory)
    is_skyrl = (hasattr(factory, "init") and hasattr(factory, "step")) or {"env_config", "extras"} <= {
        *signature.parameters
    }
    if form == "skyrl" or (form == "auto" and is_skyrl):
        return SkyRlForm(factory, settings, max_turns)
    try:
        signature.bind(**settings)
    except TypeError as error:
        raise RewardSetupError(f"its `settings` do not fit the factory's {signature}: {error}") from error
    environment = awaited(factory(**settings))
    forms = {"own": OwnForm, "trl": TrlForm, "openrlhf": OpenRlhfForm}
    return forms[_recognise(environment) if form == "auto" else form](environment)


def _recognise(environment: Any) -> str:
    if {base.__name__ for base in type(environment).__mro__} & {"AgentInstanceBase", "AgentExecutorBase"}:
        return "openrlhf"
    if not hasattr(environment, "step"):
        return "trl"
    step = inspect.signature(environment.step)
    if inspect.iscoroutinefunction(environment.step) and step.parameters.keys() & {"states", "state_dict"}:
        return "openrlhf"
    # One of the tools of an environment for TRL may be called `step`.
    return "trl" if hasattr(environment, "get_reward") or step.return_annotation in (str, "str") else "own"


def _are_messages(value: Any) -> bool:
    """And not the blocks of one message's content."""
    return isinstance(value, list) and all(isinstance(m, Mapping) and ("role" in m or "type" not in m) for m in value)


def _required(reset: SampleForm, given: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(p.name for p in reset.named if p.default is p.empty and p.name not in given)


def _question(messages: list[Message]) -> str:
    """The text of the last message, if that is the user's."""
    return as_text(messages[-1]["content"]) if messages and messages[-1]["role"] == "user" else ""


def _with_question(messages: list[Message], text: str) -> list[Message]:
    """Replaces that text. A second message of the user's is not added, as many chat templates refuse two in a row."""
    before = messages[:-1] if messages and messages[-1]["role"] == "user" else messages
    return [*before, {"role": "user", "content": text}]


def with_task(messages: list[Message], text: str) -> list[Message]:
    """Adds a paragraph to the user's last message."""
    return _with_question(messages, "\n\n".join(filter(None, [_question(messages), text])))


def from_user(observation: Any) -> list[Message]:
    text = "" if observation is None else as_text(observation)
    return [{"role": "user", "content": text}] if text else []
