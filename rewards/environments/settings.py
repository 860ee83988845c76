"""A config's `environment` section."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from rewards.environments.records import BUILT_IN_TOOLS, TOOL_CONFIG_SUFFIXES
from rewards.marks import Experiment, Rounding
from rewards.settings import WithOwnSettings, check_source, object_name, saved_name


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
    form: Experiment[Literal["auto", "own", "trl", "verl", "skyrl", "openrlhf"]] = Field(
        "auto", description="How it is [called](environments.md#from-other-trainers). `auto` goes by its methods."
    )
    max_turns: Experiment[int] = Field(8, ge=1, description="The most turns that the policy takes in an episode.")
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

    @model_validator(mode="after")
    def _check_section(self) -> Self:
        if self.factory is None and not self.tools:
            raise ValueError("give tools, a factory or both")
        if self.factory is None and self.form in ("skyrl", "openrlhf"):
            raise ValueError(f"the form {self.form} needs a factory")
        if self.factory is not None and self.form == "verl":
            raise ValueError("verl's form has only tools. Name the class under `tools`, and not as the factory")
        return self

    @field_serializer("tools")
    def _serialize_tools(self, tools: list[Any]) -> list[str | None]:
        return [_saved(tool) for tool in tools]

    @field_serializer("factory")
    def _serialize_factory(self, factory: Any) -> str | None:
        return _saved(factory)

    def files(self) -> list[Path]:
        """The user's files that the tools and the factory come from."""
        names = filter(None, map(_saved, [*self.tools, self.factory]))
        files = (name if name.endswith(TOOL_CONFIG_SUFFIXES) else name.rpartition(":")[0] for name in names)
        return [Path(file) for file in dict.fromkeys(files) if file.endswith((".py", *TOOL_CONFIG_SUFFIXES))]


def _saved(source: Any) -> str | None:
    return source if source is None or isinstance(source, str) else saved_name(source, object_name(source))
