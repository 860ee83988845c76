"""Tools, which are plain functions as in TRL or have one of verl's two forms, and how a call to one is answered."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rewards.builtin.sandbox import SandboxError
from rewards.environments.builtin_tools import ToolError
from rewards.environments.records import Message, Reply, Start, ToolCall
from rewards.image_marks import is_image, marked
from rewards.importing import find_function, put_on_path
from rewards.records import RewardSetupError
from rewards.worker import as_failure, event_loop

MAX_LIST_TEXT = 2**20  # characters, up to which a list that a tool returns is kept for rewards beside its text


class ServerError(RewardSetupError):
    """A server cannot be used. That stops a run at its start, and later loses an episode."""


def awaited(result: Any) -> Any:
    """The result of a plain or an async call."""
    return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def as_text(result: Any) -> str:
    """An image gives its mark, and a list of content blocks, as TRL allows, gives its texts and marks."""
    blocks = result if isinstance(result, list | tuple) else [result]
    if any(map(_is_image_block, blocks)):
        return "".join(map(_block_text, blocks))
    if isinstance(result, list) and result and all(isinstance(b, dict) and b.get("type") == "text" for b in result):
        return "".join(map(_block_text, result))
    return str(result)


def _is_image_block(block: Any) -> bool:
    if not isinstance(block, dict):
        return is_image(block)
    return block.get("type") in ("image", "image_url") and bool(block.get("image") or block.get("image_url"))


def _block_text(block: Any) -> str:
    if not _is_image_block(block):
        return str(block.get("text", "") if isinstance(block, dict) and block.get("type") == "text" else block)
    image = (block.get("image") or block["image_url"]) if isinstance(block, dict) else block
    return marked(image.get("url") if isinstance(image, dict) else image)


def tool_message(name: str, text: str) -> Message:
    return {"role": "tool", "name": name, "content": text}


class Tool:
    """A typed function with a docstring, and the base of the other forms."""

    form, gives_reward = "own", False

    def __init__(self, function: Callable[..., Any]) -> None:
        if inspect.isclass(function) or not hasattr(function, "__name__"):
            raise RewardSetupError(
                f"the tool {function!r} must be a function or a method. A class whose methods are tools is a `factory`"
            )
        self.function, self.name = function, function.__name__

    def schema(self) -> dict[str, Any]:
        from transformers.utils import get_json_schema

        try:
            return get_json_schema(self.function)
        except Exception as error:
            raise RewardSetupError(
                f"the tool {self.name} cannot be described to the model: {error}\nGive each parameter a type, and the "
                "function a docstring with a line for each parameter under `Args:`"
            ) from error

    def run(self, arguments: dict[str, Any], session: SimpleNamespace) -> tuple[Any, Any]:
        """The observation, and the reward or None."""
        return awaited(self.function(**arguments)), None

    def answer(self, arguments: dict[str, Any], session: SimpleNamespace) -> Reply:
        result, reward = self.run(arguments, session)
        text = as_text(result)
        returned = {"returned": result} if isinstance(result, list) and len(text) <= MAX_LIST_TEXT else {}
        return Reply([tool_message(self.name, text) | returned], reward)


class VerlFunction(Tool):
    """It may return a reward beside its response. `entry` is what verl's decorator has registered for it."""

    form = "verl"

    def __init__(self, function: Callable[..., Any], entry: Any) -> None:
        super().__init__(function)
        self.entry, self.name = entry, entry.name if entry else self.name
        returns = inspect.signature(function).return_annotation
        self.gives_reward = returns in (inspect.Signature.empty, Any) or "tuple" in str(returns).lower()

    def schema(self) -> dict[str, Any]:
        return _verl_schema(self.entry) if self.entry else super().schema()

    def run(self, arguments: dict[str, Any], session: SimpleNamespace) -> tuple[str, Any]:
        result = awaited(self.function(**arguments))
        response, reward = (*result, None)[:2] if isinstance(result, tuple) else (result, None)
        return _verl_text(response), reward


class VerlTool(Tool):
    """An instance of a subclass of BaseTool. As in verl 0.9, each call is created, executed and released."""

    form, gives_reward = "verl", True

    def __init__(self, tool: Any) -> None:
        self.tool, self.name = tool, tool.name

    def schema(self) -> dict[str, Any]:
        return _verl_schema(self.tool)

    def run(self, arguments: dict[str, Any], session: SimpleNamespace) -> tuple[str, Any]:
        given = (session.tools_kwargs.get(self.name) or {}).get("create_kwargs") or {}
        instance, _ = awaited(self.tool.create(create_kwargs=given))
        try:
            response, reward, _ = awaited(self.tool.execute(instance, arguments, agent_data=session))
        finally:
            awaited(self.tool.release(instance))
        return _verl_text(response), reward


def _verl_schema(tool: Any) -> dict[str, Any]:
    return tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)


def _verl_text(response: Any) -> str:
    if type(response).__name__ != "ToolResponse":
        return json.dumps(response, ensure_ascii=False) if isinstance(response, dict) else str(response)
    if response.video:
        raise ValueError("the tool returned a video, and only text and images can be shown")
    return "".join(map(marked, response.image or [])) + (response.text or "")


def tool_of(found: Any, form: str, settings: dict[str, Any]) -> Tool:
    """Wraps what a config has named as a tool."""
    if hasattr(found, "execute"):
        return _make_verl_tool(found, settings, None) if inspect.isclass(found) else VerlTool(found)
    registered = getattr(sys.modules.get("verl.tools.function_tool"), "FUNCTION_TOOL_REGISTRY", {})
    entry = next((entry for entry in registered.values() if entry.fn is found), None)
    return VerlFunction(found, entry) if entry or form == "verl" else Tool(found)


def read_verl_tools(path: Path) -> list[Tool]:
    """The tools of the file that verl takes as `tool_config_path`. Their modules may lie beside it."""
    import yaml

    if not path.is_file():
        raise RewardSetupError(f"the file {path} does not exist. Check its path in the config")
    content = yaml.safe_load(path.read_text())
    entries = content.get("tools") if isinstance(content, dict) else None
    if not entries or not all(isinstance(entry, dict) and "." in entry.get("class_name", "") for entry in entries):
        raise RewardSetupError(f"{path} must hold a list `tools`, in which each has a class_name such as module.Class")
    put_on_path([path.parent])
    classes = [find_function(":".join(entry["class_name"].rsplit(".", 1))) for entry in entries]
    return [
        _make_verl_tool(c, e.get("config") or {}, e.get("tool_schema")) for c, e in zip(classes, entries, strict=True)
    ]


def _make_verl_tool(kind: Any, config: dict[str, Any], schema: dict[str, Any] | None) -> Tool:
    parsed = schema and import_module("verl.tools.schemas").OpenAIFunctionToolSchema.model_validate(schema)
    try:
        return VerlTool(kind(config=config, tool_schema=parsed))
    except AttributeError as error:
        if error.name != "tool_schema":
            raise
        raise RewardSetupError(
            f"the tool {kind.__name__} has no schema of its own. Under `tools`, name verl's YAML file that gives it one"
        ) from error


class Toolbox:
    """The tools of one episode."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        # The part of verl's `agent_data` that belongs to the tools, which they share for the episode.
        self.session = SimpleNamespace(request_id="", tools_kwargs={}, extra_fields={}, metrics={})
        self.tools: dict[str, Tool] = {}
        for tool in tools:
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise RewardSetupError(f"two tools are called {tool.name}. Rename one, or leave it out")

    def begin(self, start: Start) -> None:
        extra = start.columns.get("extra_info")
        given = (extra.get("tools_kwargs") if isinstance(extra, Mapping) else None) or start.columns.get("tools_kwargs")
        self.session.request_id, self.session.tools_kwargs = str(start.seed), given or {}

    def answer(self, call: ToolCall) -> Reply:
        """Whatever the model may have caused goes back to it as an observation."""
        try:
            if call.error is not None:
                raise ToolError(f"Error: {call.error}")
            if call.name not in self.tools:
                raise ToolError(f"Error: there is no tool {call.name!r}. The tools are: {', '.join(self.tools)}.")
            return self.tools[call.name].answer(call.arguments, self.session)
        except ToolError as error:
            text = str(error)
        except Exception as error:
            if isinstance(error, SandboxError | ServerError) or as_failure(error).failure == "memory":
                raise
            text = f"Error: {type(error).__name__}: {error}"
        return Reply([tool_message(call.name, text)], tool_errors=1)
