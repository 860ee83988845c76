"""The schema, seen as a flat list of dotted keys."""

import typing
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from grpo.config.schema import Config
from rewards.settings import BUILT_INS, OwnSettings, RewardSettings

SOURCE_KEYS = ("data.train", "data.eval")
REWARD_KINDS: dict[str, type[RewardSettings]] = {"your own": OwnSettings, **BUILT_INS}


def _kinds(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in typing.get_args(annotation):
        yield from _kinds(inner)


def section_type(field: FieldInfo) -> type[BaseModel] | None:
    """The section that a field holds, alone or in a list."""
    return next((k for k in _kinds(field.annotation) if isinstance(k, type) and issubclass(k, BaseModel)), None)


@cache
def all_keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Sections included, and list positions left out: `rewards.weight`. A reward has the keys of every kind."""
    keys: dict[str, FieldInfo] = {}
    for variant in [section, *(REWARD_KINDS.values() if section is RewardSettings else [])]:
        for name, field in variant.model_fields.items():
            keys.setdefault(prefix + name, field)
            if inner := section_type(field):
                keys |= all_keys(inner, f"{prefix}{name}.")
    return keys


def without_positions(key: str) -> str:
    return ".".join(part for part in key.split(".") if not part.isdigit())


def holds_text(key: str, text: str) -> bool:
    """Whether an override's text is the value as it stands, and not YAML."""
    key = without_positions(key)
    if key in SOURCE_KEYS:  # a path, which may be a pattern, or a list or mapping
        return text[:1] + text[-1:] not in ("[]", "{}")
    if ".keep." in key and key.endswith(".matches"):  # a regular expression
        return True
    field = all_keys().get(key)
    return key == "rewards.function" or (field is not None and field.annotation in (str, str | None))


def choices(field: FieldInfo) -> list[str]:
    literals = (kind for kind in _kinds(field.annotation) if typing.get_origin(kind) is typing.Literal)
    return [str(choice) for kind in literals for choice in typing.get_args(kind)]
