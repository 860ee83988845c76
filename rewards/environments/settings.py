"""A config's `environment` section."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_serializer, field_validator, model_validator

from rewards.environments.records import BUILT_IN_TOOLS, TOOL_CONFIG_SUFFIXES
from rewards.settings import OBJECT_MARK, SOURCE, check_on_failure, object_name, saved_name


class EnvironmentSettings(BaseModel):
    """The tools or the environment that the policy takes turns with. Each sample is then an episode."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    tools: list[Any] = Field(
        [],
        description="Each is `calculator`, `python`, `file.py:name`, `module:name` or verl's YAML file of tools. From "
        "Python, also the function itself.",
    )
    factory: Any = Field(
        None, description="The class or function that makes an episode's environment, named as a tool is."
    )
    settings: dict[str, JsonValue] = Field(
        {}, description="Keyword arguments for the factory. Also skyrl-gym's `env_config`, and a verl tool's `config`."
    )
    form: Literal["auto", "own", "trl", "verl", "skyrl", "openrlhf"] = Field(
        "auto", description="How it is [called](environments.md#from-other-trainers). `auto` goes by its methods."
    )
    max_turns: int = Field(8, ge=1, description="The most turns that the policy takes in an episode.")
    max_observation_tokens: int = Field(1024, ge=1, description="A longer observation is cut to this length.")
    max_context_tokens: int | None = Field(
        None,
        ge=1,
        description="The most tokens in an episode's context. By default, it has room for the longest prompt, and for "
        "`max_turns` whole turns and observations, within the model's own context.",
    )
    max_concurrent: int = Field(256, ge=1, description="The most episodes under way at once. Each has a process.")
    reproducible: bool = Field(
        True, description="With `false`, each episode goes on without waiting for the others' turn, and runs differ."
    )
    tool_format: str = Field("auto", description="How the model writes tool calls. `auto` goes by its chat template.")
    weight: float = Field(1.0, description="The factor of the environment's reward in the sum. At 0 it is only logged.")
    timeout: float = Field(30.0, gt=0, le=10**6, description="Seconds for one tool call, reset or step.")
    start_timeout: float = Field(120.0, gt=0, le=10**6, description="Seconds for a process to load the code.")
    memory_gib: float = Field(2.0, gt=0, le=10**6, description="What an episode's process may allocate.")
    on_failure: float | Literal["worst", "unscored", "stop"] = Field(
        "worst", description="What an episode gets if it is [lost](environments.md#failures). Also a number."
    )
    max_failure_rate: float = Field(
        0.5, ge=0, le=1, description="A larger share of lost episodes in 3 batches running stops the run. 1 never does."
    )

    @field_validator("tools", mode="before")
    @classmethod
    def _check_tools(cls, tools: Any) -> list[Any]:
        tools = list(tools) if isinstance(tools, list | tuple) else [tools]
        for tool in tools:
            if not (isinstance(tool, str) and (tool in BUILT_IN_TOOLS or tool.endswith(TOOL_CONFIG_SUFFIXES))):
                _check_source(tool, f"{', '.join(BUILT_IN_TOOLS)}, file.py:name or module:name")
        return tools

    @field_validator("factory")
    @classmethod
    def _check_factory(cls, factory: Any) -> Any:
        if isinstance(factory, dict):
            raise ValueError("must be one class. For several, give each source of the data an `environment` of its own")
        if factory is not None:
            _check_source(factory, "file.py:name or module:name")
        return factory

    @field_validator("on_failure", mode="before")
    @classmethod
    def _check_on_failure(cls, value: Any) -> Any:
        return check_on_failure(value)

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


def _check_source(source: Any, expected: str) -> None:
    if isinstance(source, str) and source.startswith(OBJECT_MARK):
        name = source.rpartition(":")[2]
        raise ValueError(f"{name} was a Python object. Pass it to grpo.train again, or name its file here")
    is_named = isinstance(source, str) and SOURCE.fullmatch(source)
    if not (is_named or callable(source) or hasattr(source, "execute")):  # the last is an instance of verl's BaseTool
        raise ValueError(f"must be {expected}, but is {source!r}")


def _saved(source: Any) -> str | None:
    return source if source is None or isinstance(source, str) else saved_name(source, object_name(source))
