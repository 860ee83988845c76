"""The schema, seen as a flat list of dotted keys."""

import typing
from collections.abc import Iterator
from functools import cache, reduce
from operator import or_
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from grpo.config.schema import Config
from rewards.marks import Mark
from rewards.settings import BUILT_INS, OwnSettings, RewardSettings

SOURCE_KEYS = ("data.train", "data.eval", "supervised.data")
REWARD_KINDS: dict[str, type[RewardSettings]] = {"your own": OwnSettings, **BUILT_INS}


@cache
def all_keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Every key and section, without list positions, as in `rewards.weight`. It covers every kind of reward."""
    keys: dict[str, FieldInfo] = {}
    for variant in [section, *(REWARD_KINDS.values() if section is RewardSettings else [])]:
        for name, field in variant.model_fields.items():
            keys.setdefault(prefix + name, field)
            if inner := section_type(field):
                keys |= all_keys(inner, f"{prefix}{name}.")
    return keys


def section_type(field: FieldInfo) -> type[BaseModel] | None:
    """The section that a field holds, alone or in a list. It is None for a plain value."""
    classes = (kind for kind in _nested_types(field.annotation) if isinstance(kind, type))
    return next((kind for kind in classes if issubclass(kind, BaseModel)), None)


def choices(field: FieldInfo) -> list[str]:
    literals = (kind for kind in _nested_types(field.annotation) if typing.get_origin(kind) is typing.Literal)
    return [str(choice) for kind in literals for choice in typing.get_args(kind)]


def description(field: FieldInfo) -> str:
    return (field.description or "").replace("\n", " ")


def without_positions(key: str) -> str:
    return ".".join(part for part in key.split(".") if not part.isdigit())


def marks(field: FieldInfo) -> Mark:
    return reduce(or_, (item for item in field.metadata if isinstance(item, Mark)), Mark(0))


def is_marked(key: str, wanted: Mark) -> bool:
    """Whether that setting, or the mapping that holds it, has one of those marks. A whole section is the experiment."""
    key = without_positions(key)
    while key and key not in all_keys():
        key = key.rpartition(".")[0]
    return bool(((key and marks(all_keys()[key])) or Mark.EXPERIMENT) & wanted)


def holds_text(key: str, text: str) -> bool:
    """Whether an override's text is taken as it was typed, and not parsed as YAML."""
    key = without_positions(key)
    if key in SOURCE_KEYS:  # a path or a pattern, unless it is written as a list or a mapping
        return text[:1] + text[-1:] not in ("[]", "{}")
    if ".keep." in key and key.endswith(".matches"):  # a regular expression
        return True
    field = all_keys().get(key)
    names_code = key == "rewards.function" or key.endswith(("environment.factory", "environment.agent"))
    return names_code or (field is not None and field.annotation in (str, str | None))


def _nested_types(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in typing.get_args(annotation):
        yield from _nested_types(inner)
