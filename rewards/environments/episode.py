"""What an environment's processes do. The parent loads the user's code, and each fork plays one episode."""

import contextlib
import importlib
import json
import random
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from rewards.environments import snapshots, stand_ins
from rewards.environments.builtin_tools import calculator, python_tool
from rewards.environments.forms import Form, make_form
from rewards.environments.records import (
    TAKEN_FOR_TRL,
    TOOL_CONFIG_SUFFIXES,
    Description,
    Ending,
    Message,
    Reply,
    Start,
    ToolCall,
    plain_copy,
)
from rewards.environments.tools import Tool, Toolbox, VerlTool, as_text, read_verl_tools, tool_message, tool_of
from rewards.forms import as_number
from rewards.image_marks import cut_around_marks, files_of
from rewards.importing import find_function, release_package_name, with_variables
from rewards.records import RewardSetupError
from rewards.worker import limit_memory, seed_generators

CHARACTERS_PER_TOKEN = 32  # far above any text's mean, so that the driver's count of tokens decides what is kept
MAX_OPENING_CHARACTERS = 2**23


class Episode:
    """The loaded code, of which each fork has its own copy. The public methods are the driver's tasks."""

    def __init__(self, request: dict[str, Any]) -> None:
        for name in ("asyncio", "cloudpickle", "numpy.random"):  # once, and numpy in time to be seeded
            importlib.import_module(name)
        # MCP's library takes a second to import, so only a section that needs a client pays for it.
        self.mcp: Any = request["mcp"] and importlib.import_module("rewards.environments.mcp_tools")
        self.openenv: Any = request["openenv"] and importlib.import_module("rewards.environments.openenv")
        for name in ("httpcore2", "jsonschema") if self.mcp or self.openenv else ():
            importlib.import_module(name)  # or the clients would, at their first use in every fork
        stand_ins.install()
        release_package_name()
        self.request, self.settings = request, with_variables(request["settings"])
        self.url = with_variables(request["openenv"])
        self.servers = [s | with_variables({"url": s["url"], "headers": s["headers"]}) for s in request["mcp"]]
        self.connections, self.is_over = contextlib.ExitStack(), False
        self.factory = request["factory"] and find_function(request["factory"])
        self.tools = [tool for source in request["tools"] for tool in self._load_tools(source)]
        if (
            self.settings
            and not (self.factory or self.url)
            and not any(isinstance(tool, VerlTool) for tool in self.tools)
        ):
            raise RewardSetupError("its `settings` are for a factory, and it has none. Plain tools take no settings")

    def describe(self) -> dict[str, Any]:
        with contextlib.closing(self.connections):  # an error that passed through MCP would come out in a group
            self._make()
        form, tools = self.form, self.toolbox.tools.values()
        if not tools and not self.factory and self.servers and not self.url:
            raise RewardSetupError("its MCP servers list no tools")
        if not tools and not form.reads_text and not form.gives_reward:
            raise RewardSetupError("it has no `step`, no `get_reward` and no public method to offer as a tool")
        of_tools = "verl" if any(tool.form == "verl" for tool in tools) else "own"
        gives_reward = form.gives_reward or any(tool.gives_reward for tool in tools)
        # This fork ends here. To describe a tool, transformers imports torch, which may exceed the user's allowance.
        limit_memory(2**60)
        if self.url:
            self.openenv.check_capacity(self.url, self.request["max_concurrent"])
        try:
            schemas = json.loads(json.dumps([tool.schema() for tool in tools]))
        except RewardSetupError as error:
            if form.name == "trl" and self.request["form"] == "auto":
                raise RewardSetupError(f"{error}\n{TAKEN_FOR_TRL}") from error
            raise
        name = form.name if self.factory or self.url else "trl" if self.request["form"] == "trl" else of_tools
        reads_row = form.reads_row or of_tools == "verl"
        return vars(Description(name, schemas, form.reads_text, gives_reward, form.needs(), form.reads(), reads_row))

    def start(self, fields: dict[str, Any]) -> list[Message]:
        start = Start(**fields)
        seed_all(start.group_seed)
        self._make()
        self.toolbox.begin(start)
        generators = self._generators()
        _seed_own(generators, start.group_seed)
        if not (messages := _checked(self.form.reset(start))):
            raise ValueError("it gave an opening without any message")
        opening = json.dumps([{**message, "content": _text_of(message)} for message in messages])
        if len(opening) > MAX_OPENING_CHARACTERS:
            raise ValueError(f"the opening conversation has {len(opening):,} characters, which no model can read")
        seed_all(start.seed)
        _seed_own(generators, start.seed)
        return [message | files_of(message["content"]) for message in json.loads(opening)]

    def call(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self.is_over:  # an earlier call has ended it, and a further one must not earn its reward again
            return self._bounded(Reply([tool_message(fields["name"], "The episode is over.")], done=True))
        answer = self.toolbox.answer(ToolCall(**fields))
        self.is_over = answer.done
        return self._bounded(answer)

    def step(self, text: str) -> dict[str, Any]:
        answer = self.form.step(text)
        if not answer.messages and not answer.done:  # many chat templates refuse two of the model's turns in a row
            answer = replace(answer, messages=[{"role": "user", "content": ""}])
        return self._bounded(answer)

    def finish(self, wants_snapshot: bool) -> dict[str, Any]:
        reward, snapshot = _reward(self.form.final_reward()), None
        # An episode that earns nothing has earned 0. With None it would be left out of its group's comparison.
        if reward is None and (self.form.reads_text or any(t.gives_reward for t in self.toolbox.tools.values())):
            reward = 0.0
        if wants_snapshot and self.form.environment is not None:
            source = self.request["factory"]
            file = source.rpartition(":")[0] if isinstance(source, str) else ""
            snapshot = snapshots.take(self.form.environment, file if file.endswith(".py") else None)
        self.form.close()
        self.connections.close()
        return vars(Ending(reward, snapshot))

    def _load_tools(self, source: str | bytes) -> list[Tool]:
        if source == "calculator":
            return [Tool(calculator)]
        if source == "python":
            return [Tool(python_tool(self.request["timeout"], self.request["memory"]))]
        if isinstance(source, str) and source.endswith(TOOL_CONFIG_SUFFIXES):
            return read_verl_tools(Path(source).absolute())
        return [tool_of(find_function(source), self.request["form"], self.settings)]

    def _make(self) -> None:
        limit_memory(self.request["memory"])
        self.form: Form = (
            self.openenv.OpenEnvForm(self.url, self.settings, self.connections)
            if self.url
            else make_form(self.factory, self.request["form"], self.settings, self.request["max_turns"])
        )
        served = self.mcp.connect(self.servers, self.connections) if self.servers else []
        self.toolbox = Toolbox([*self.tools, *served, *self.form.tools()])

    def _generators(self) -> list[Any]:
        """Those that the user's files and the new environment hold. Every fork would find them in the same state."""
        owners = [self.factory, *(getattr(tool, "function", None) for tool in self.tools)]
        modules = dict.fromkeys(sys.modules.get(getattr(owner, "__module__", "")) for owner in owners)
        held = (value for each in (*modules, self.form.environment) for value in getattr(each, "__dict__", {}).values())
        numpy = sys.modules["numpy.random"]
        return [value for value in held if type(value) in (random.Random, numpy.Generator, numpy.RandomState)]

    def _bounded(self, answer: Reply) -> dict[str, Any]:
        """The reply in built-in types. Its messages share one allowance, so that their number is bounded too."""
        left = self.request["max_observation_tokens"] * CHARACTERS_PER_TOKEN
        messages, cut = [], 0
        for message in _checked(answer.messages):
            if left <= 0:
                cut = 1
                break
            kept = cut_around_marks(text := _text_of(message), itemgetter(slice(left)))
            names = {key: str(message[key]) for key in ("role", "name") if key in message}
            # A lone surrogate would raise in the driver's tokenizer.
            messages.append(names | {"content": kept.encode(errors="replace").decode()} | files_of(kept))
            messages[-1] |= {"returned": plain_copy(message["returned"])} if "returned" in message else {}
            cut, left = int(kept != text), left - len(text) - 1
        return vars(replace(answer, messages=messages, reward=_reward(answer.reward), cut_observations=cut))


def seed_all(seed: int) -> None:
    seed_generators(seed)
    if torch := sys.modules.get("torch"):  # or every fork would draw the same numbers
        torch.default_generator.manual_seed(seed % 2**63)


def _seed_own(generators: list[Any], seed: int) -> None:
    for number, generator in enumerate(generators):
        own = random.Random(f"{seed} {number}").getrandbits(32)
        if hasattr(generator, "seed"):
            generator.seed(own)
        else:
            generator.bit_generator.state = type(generator.bit_generator)(own).state


def _text_of(message: Message) -> str:
    return "" if message["content"] is None else as_text(message["content"])


def _checked(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not all(
        isinstance(m, Mapping) and {"role", "content"} <= {*m} for m in messages
    ):
        raise TypeError(f"it gave {reprlib.repr(messages)} for a list of messages, each with a role and a content")
    return messages


def _reward(value: Any) -> float | None:
    if value is not None and as_number(value) is None:
        raise ValueError(f"it gave the reward {reprlib.repr(value)}, which must be a finite number or None")
    return as_number(value)
