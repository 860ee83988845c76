"""An ablation's spec: its schema, and loading it from YAML with the command line's overrides."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from grpo.config import Section
from grpo.config.error_messages import nearest
from grpo.config.loading import RECIPES, parse_overrides
from grpo.config.yaml_text import parse_yaml, read_yaml
from grpo.errors import InputError, logger
from rewards.controls import Control

SPECS = RECIPES / "ablations"
TEXT_KEYS = ("base", "baseline", "output_dir")  # on the command line, their values are taken as text
Overrides = dict[str, Any]


class SpecSettings(Section):
    base: str | dict[str, Any] = Field(description="A recipe's name, a config file, or a config written out.")
    overrides: Overrides = Field({}, description="Dotted keys and values, for every run.")
    arms: dict[str, Overrides] = Field({"base": {}}, min_length=1, description="Each name has its dotted overrides.")
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(
        {}, description="Each dotted key has a list, as in {algorithm.kl.beta: [0.01, 0.1]}."
    )
    controls: list[Control] = Field([], description="A list, as in [random, format, shuffled-images].")
    seeds: list[Annotated[int, Field(ge=0)]] = Field([0, 1, 2], min_length=1, description="A list, as in [0, 1, 2].")
    baseline: str | None = Field(None, description="The arm that the others are compared with.")
    fork_at: int | None = Field(None, ge=1, description="The step of the base from which every arm starts.")
    output_dir: str | None = Field(None, min_length=1, description="A folder.")
    parallel: int | None = Field(None, ge=1, description="How many runs go side by side.")
    keep_checkpoints: bool = Field(True, description="Whether a finished run keeps its checkpoints.")

    @field_validator("overrides", "grid", mode="before")
    @classmethod
    def _left_empty(cls, given: Any) -> Any:
        return {} if given is None else given

    @field_validator("arms", mode="before")
    @classmethod
    def _named(cls, arms: Any) -> Any:
        if not isinstance(arms, dict):
            return arms
        if odd := [name for name in arms if name is None or isinstance(name, bool) or not str(name).strip()]:
            raise ValueError(f"YAML read a name as {odd[0]!r}. Put it in quotes, or choose another")
        return {str(name): {} if overrides is None else overrides for name, overrides in arms.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.baseline not in (None, *self.arms):
            raise ValueError(f"baseline: {self.baseline!r} is not an arm. There are: {', '.join(self.arms)}")
        lists: dict[str, list[Any]] = {"seeds": self.seeds, "controls": self.controls}
        for key, values in (lists | {f"grid.{k}": v for k, v in self.grid.items()}).items():
            if twice := [value for place, value in enumerate(values) if value in values[:place]]:
                raise ValueError(f"{key}: {twice[0]!r} is there twice, and would give the same run. Keep one")
        if taken := [control for control in self.controls if control in self.arms]:
            raise ValueError(f"controls: the arm {taken[0]} has the name that this control needs. Rename the arm")
        return self

    @property
    def all_arms(self) -> dict[str, Overrides]:
        """The arms and the controls. A control is the baseline arm, trained on another reward or other images."""
        baseline = self.arms[self.baseline or next(iter(self.arms))]
        return self.arms | {control: baseline | {"control": control} for control in self.controls}


@dataclass(frozen=True)
class Spec:
    name: str
    folder: Path
    settings: SpecSettings
    from_command_line: frozenset[str]  # keys such as `arms.NAME.KEY`, `overrides.KEY` and `base`

    def base_dir(self, key: str) -> Path:
        """The folder that a relative path under that key starts from: the current one, or that of the spec's file."""
        on_command_line = any(f"{key}.".startswith(f"{given}.") for given in self.from_command_line)
        return Path.cwd() if on_command_line else self.folder

    @property
    def output_dir(self) -> Path | None:
        given = self.settings.output_dir
        return Path(os.path.abspath(self.base_dir("output_dir") / os.path.expanduser(given))) if given else None


def spec_names() -> list[str]:
    return sorted(path.stem for path in SPECS.glob("*.yaml"))


def load_spec(source: str, overrides: Iterable[str]) -> Spec:
    names = spec_names()
    if not os.path.isfile(source) and source not in names:
        raise InputError(f"{source} is neither a spec file nor a shipped ablation. There are: {', '.join(names)}.")
    path = Path(source).absolute() if Path(source).is_file() else SPECS / f"{source}.yaml"
    raw = read_yaml(path)
    if not isinstance(raw, dict) or "base" not in raw:
        raise InputError(f"{path} is not an ablation's spec, which needs `base` and has `arms`. See docs/ablations.md.")
    keys = [_apply_override(raw, text) for text in overrides]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{twice[0].removeprefix('overrides.')} is overridden twice. Keep one.")
    try:
        return Spec(path.stem, path.parent, SpecSettings.model_validate(raw), frozenset(keys))
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None


def _apply_override(raw: dict[str, Any], text: str) -> str:
    """Sets a key of the spec, or else a config key for every run. Returns its dotted place in the spec."""
    key, equals, value = text.partition("=")
    first, _, rest = key.partition(".")
    if not equals or not all(key.split(".")):
        raise InputError(f"{text!r} is not an override. Write key=value, as in seeds=[0,1] or train.steps=50.")
    if key in SpecSettings.model_fields:
        raw[key] = value if key in TEXT_KEYS and value != "null" else parse_yaml(value, key)
        return key
    if first == "grid":
        _copied_section(raw, "grid")[rest] = parse_yaml(value, key)
        return key
    if first == "arms":
        _set_in_arms(_copied_section(raw, "arms"), rest, value)
        return key
    key = rest if first in ("base", "overrides") else key
    _set_config_key(_copied_section(raw, "overrides"), key, value)
    return f"overrides.{key}"


def _set_in_arms(arms: dict[Any, Any], place: str, value: str) -> None:
    # A name may hold dots, or be a number.
    known = [name for name in arms if f"{place}.".startswith(f"{name}.")]
    name = max(known, key=lambda name: len(str(name)), default=place.partition(".")[0])
    if not known:
        logger.warning(f"the command line adds an arm, {name}.")
    if key := place[len(str(name)) + 1 :]:
        _set_config_key(_copied_section(arms, name), key, value)
    else:
        arms[name] = parse_yaml(value, f"arms.{name}")


def _set_config_key(overrides: dict[str, Any], key: str, value: str) -> None:
    overrides.pop(key, None)  # so that it is applied last
    overrides |= parse_overrides([f"{key}={value}"])


def _copied_section(parent: dict[Any, Any], key: Any) -> dict[Any, Any]:
    """Replaces `parent[key]` by a copy that is safe to edit, because YAML aliases share their mappings."""
    if not isinstance(parent.get(key) or {}, dict):
        raise InputError(f"{key}: must hold keys and values, but is {parent[key]!r}.")
    parent[key] = dict(parent.get(key) or {})
    return parent[key]


def _explain(problem: ErrorDetails) -> str:
    first, key = str(problem["loc"][0]) if problem["loc"] else "", ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        closest = nearest(key, SpecSettings.model_fields)
        return f"{key}: unknown key. The nearest is {closest}. Settings for every run go under `overrides`."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}.".removeprefix(": ")
    hint = field.description if (field := SpecSettings.model_fields.get(first)) else ""
    return f"{key}: {problem['msg'].replace('Input ', '', 1)}, but is {problem['input']!r}. {hint}"
