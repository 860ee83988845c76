"""What tools and agents import from verl and OpenRLHF, for machines without those packages.

Each pins versions of transformers that this project cannot use, so pip cannot install it beside us. A package that is
installed all the same comes first. Only the names are given that a tool or an agent needs to be defined.
"""

import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class PropertySchema(BaseModel):
    type: str | list[str]
    description: str | None = None
    enum: list[Any] | None = None


class ParametersSchema(BaseModel):
    type: str
    properties: dict[str, PropertySchema]
    required: list[str] = []


class FunctionSchema(BaseModel):
    name: str
    description: str
    parameters: ParametersSchema = ParametersSchema(type="object", properties={})
    strict: bool = False


class ToolSchema(BaseModel):
    type: str
    function: FunctionSchema


class BaseTool:
    """A subclass supplies `execute`."""

    def __init__(self, config: dict[str, Any], tool_schema: ToolSchema | None) -> None:
        self.config = config
        self.tool_schema: Any = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> ToolSchema:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        return instance_id or "call", ToolResponse()  # a process makes one call at a time

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **_: Any) -> None:
        """There is nothing to release until a subclass creates something."""


FUNCTION_TOOLS: dict[str, SimpleNamespace] = {}


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """A decorator, with or without its arguments."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        from transformers.utils import get_json_schema

        title = name if isinstance(name, str) else function.__name__
        described = ToolSchema.model_validate(schema or get_json_schema(function))
        if schema is None:
            described.function.name = title
        FUNCTION_TOOLS[title] = SimpleNamespace(name=title, fn=function, tool_schema=described)
        return function

    return register(name) if callable(name) else register


class AgentInstanceBase:
    """A subclass supplies `step`."""

    def __init__(self, *_: Any, **__: Any) -> None:
        """It accepts whatever a subclass passes on."""

    async def reset(self, states: dict[str, Any], **_: Any) -> dict[str, Any]:
        return states


class AgentExecutorBase:
    """A subclass runs the engine itself, so it can be defined and not used."""


class MultiTurnAgentExecutor(AgentExecutorBase):
    def __init__(self, agent_instance_cls: type) -> None:
        self.agent_instance_cls = agent_instance_cls


_SCHEMAS = {
    "ToolResponse": ToolResponse,
    "OpenAIFunctionPropertySchema": PropertySchema,
    "OpenAIFunctionParametersSchema": ParametersSchema,
    "OpenAIFunctionSchema": FunctionSchema,
    "OpenAIFunctionToolSchema": ToolSchema,
}
MODULES: dict[str, dict[str, Any]] = {
    "verl.tools.schemas": _SCHEMAS,
    "verl.tools.base_tool": {
        "BaseTool": BaseTool,
        "ToolResponse": ToolResponse,
        "OpenAIFunctionToolSchema": ToolSchema,
    },
    "verl.tools.function_tool": {"function_tool": function_tool, "FUNCTION_TOOL_REGISTRY": FUNCTION_TOOLS},
    "verl.utils.rollout_trace": {"rollout_trace_op": lambda method: method},
    "openrlhf.utils.agent": {
        each.__name__: each for each in (AgentInstanceBase, AgentExecutorBase, MultiTurnAgentExecutor)
    },
}


class _Importer(Loader):
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_ours = any(f"{module}.".startswith(f"{name}.") for module in MODULES)
        return ModuleSpec(name, self, is_package=name not in MODULES) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(MODULES.get(module.__name__, {}))


def install() -> None:
    """Comes last among Python's importers, so it is asked only for what is not installed."""
    sys.meta_path.append(_Importer())
