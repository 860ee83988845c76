"""A config's `environment` section."""

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_serializer, field_validator, model_validator

from rewards.code_names import check_source, object_name, saved_name
from rewards.environments.records import BUILT_IN_TOOLS, TOOL_CONFIG_SUFFIXES
from rewards.marks import Experiment, Rounding, Unknown
from rewards.secret_fields import is_written_out, url_credentials
from rewards.settings import WithOwnSettings

KINDS = ("factory", "agent", "command", "verifiers", "openenv")  # a section has at most one of these


class McpServer(BaseModel):
    """An MCP server, whose tools the policy may call."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    command: Experiment[list[str] | None] = Field(
        None, min_length=1, description="A program that speaks MCP over stdio. Each episode starts its own."
    )
    url: Unknown[str | None] = Field(
        None,
        pattern=r"^(https?://|\$\{)",
        description="In place of `command`: a server that speaks MCP over HTTP. Its login and query are secret.",
    )
    headers: Unknown[dict[str, str]] = Field(
        {}, description="For `url`, such as `{Authorization: 'Bearer ${MY_KEY}'}`. They are secret."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either a command or a url")
        if self.command and self.headers:
            raise ValueError("headers are for a url. A command gets the trainer's environment variables")
        return self


class EnvironmentSettings(WithOwnSettings):
    """The [tools or the environment](environments.md) that the policy takes turns with. Each sample is then an
    episode. A source of the data may have its own, with the same keys."""

    tools: Experiment[list[Any]] = Field(
        [],
        description="Each is `calculator`, `python`, `file.py:name`, `module:name` or verl's YAML file of tools. From "
        "Python, also the function itself.",
    )
    factory: Experiment[Any] = Field(
        None, description="The class or function that makes an episode's environment, named as a tool is."
    )
    agent: Experiment[Any] = Field(
        None, description="A function that [talks to the policy through OpenAI's API](agents.md), named as a tool is."
    )
    command: Experiment[list[str] | None] = Field(
        None, min_length=1, description="A program that does so, with its arguments. It gets the row on stdin."
    )
    verifiers: Experiment[str | None] = Field(
        None, min_length=1, description="A [taskset of verifiers](agents.md#verifiers), whose rubric is the reward."
    )
    openenv: Unknown[str | None] = Field(
        None,
        pattern=r"^(wss?://|\$\{)",
        description="The WebSocket address of [an OpenEnv server](agents.md#openenv). Its login and query are secret.",
    )
    mcp: list[McpServer] = Field([], description="[MCP servers](agents.md#mcp), whose tools join `tools`.")
    form: Experiment[Literal["auto", "own", "trl", "verl", "skyrl", "openrlhf"]] = Field(
        "auto", description="How it is [called](environments.md#from-other-trainers). `auto` goes by its methods."
    )
    max_turns: Experiment[int] = Field(8, ge=1, description="The most turns, or calls of an agent, in an episode.")
    max_observation_tokens: Experiment[int] = Field(
        1024, ge=1, description="A longer observation is cut to this length."
    )
    max_context_tokens: Experiment[int | None] = Field(
        None,
        ge=1,
        description="The most tokens in an episode's context. By default, it has room for the longest prompt, and for "
        "`max_turns` whole turns and observations, within the model's own context.",
    )
    max_concurrent: Rounding[int] = Field(
        256, ge=1, description="The most episodes under way at once. Each has a process."
    )
    reproducible: Rounding[bool] = Field(
        True, description="With `false`, each episode goes on without waiting for the others' turn, and runs differ."
    )
    tool_format: Experiment[str] = Field(
        "auto", description="How the model writes tool calls. `auto` goes by its chat template."
    )

    @field_validator("tools", mode="before")
    @classmethod
    def _check_tools(cls, tools: Any) -> list[Any]:
        tools = list(tools) if isinstance(tools, list | tuple) else [tools]
        for tool in tools:
            if not (isinstance(tool, str) and (tool in BUILT_IN_TOOLS or tool.endswith(TOOL_CONFIG_SUFFIXES))):
                check_source(tool or "", f"{', '.join(BUILT_IN_TOOLS)}, file.py:name or module:name")
        return tools

    @field_validator("factory")
    @classmethod
    def _check_factory(cls, factory: Any) -> Any:
        if isinstance(factory, dict):
            raise ValueError("must be one class. For several, give each source of the data an `environment` of its own")
        return check_source(factory)

    @field_validator("agent")
    @classmethod
    def _check_agent(cls, agent: Any) -> Any:
        return check_source(agent)

    @model_validator(mode="after")
    def _check_section(self) -> Self:
        kinds = [kind for kind in KINDS if getattr(self, kind) is not None]
        if not (kinds or self.tools or self.mcp):
            raise ValueError(f"give tools, a factory or both, or else one of {', '.join(KINDS[1:])} and mcp")
        if len(kinds) > 1:
            raise ValueError(f"{kinds[0]} and {kinds[1]} each say how an episode is played. Remove one")
        if self.is_agent and (self.tools or self.mcp or self.form != "auto"):
            raise ValueError(f"with {kinds[0]}, the agent brings its own tools. Remove tools, mcp and form")
        if self.factory is None and self.form in ("skyrl", "openrlhf"):
            raise ValueError(f"the form {self.form} needs a factory")
        if self.factory is not None and self.form == "verl":
            raise ValueError("verl's form has only tools. Name the class under `tools`, and not as the factory")
        return self

    @field_serializer("tools")
    def _serialize_tools(self, tools: list[Any]) -> list[str | None]:
        return [_saved(tool) for tool in tools]

    @field_serializer("factory", "agent")
    def _serialize_code(self, code: Any) -> str | None:
        return _saved(code)

    @property
    def is_agent(self) -> bool:
        """Whether the user's code asks for the turns, through the endpoint."""
        return self.agent is not None or bool(self.command or self.verifiers)

    @property
    def may_set_the_task(self) -> bool:
        """Whether it can write the first message itself, so that the data needs no prompt."""
        return any(getattr(self, kind) is not None for kind in KINDS)

    def secret_fields(self) -> list[str]:
        urls = {"openenv": self.openenv} | {f"mcp.{number}.url": server.url for number, server in enumerate(self.mcp)}
        with_keys = [key for key, url in urls.items() if any(map(is_written_out, url_credentials(url or "")))]
        return [*super().secret_fields(), "mcp.headers", *with_keys]

    def files(self) -> list[Path]:
        """The user's files that the tools, the factory and the programs come from."""
        names = filter(None, map(_saved, [*self.tools, self.factory, self.agent]))
        files = [name if name.endswith(TOOL_CONFIG_SUFFIXES) else name.rpartition(":")[0] for name in names]
        files.append(self.verifiers or "")
        code = [Path(file) for file in dict.fromkeys(files) if file.endswith((".py", *TOOL_CONFIG_SUFFIXES))]
        commands = filter(None, [self.command, *(server.command for server in self.mcp)])
        return code + [
            Path(word) for words in commands for word in words if os.path.isabs(word) and os.path.isfile(word)
        ]


def _saved(source: Any) -> str | None:
    return source if source is None or isinstance(source, str) else saved_name(source, object_name(source))
