"""The command line's `key=value` texts, written into a spec before it is validated."""

from collections.abc import Callable, Collection
from typing import Any

from grpo.config.loading import parse_overrides
from grpo.config.yaml_text import parse_yaml
from grpo.errors import InputError

TEXT_KEYS = ("base", "baseline", "output_dir")


def apply_override(raw: dict[str, Any], text: str, spec_keys: Collection[str], notify: Callable[[str], None]) -> str:
    """Sets a key of the spec, or else a config key for every run. Returns its dotted place in the spec."""
    key, equals, value = text.partition("=")
    first, _, rest = key.partition(".")
    if not equals or not all(key.split(".")):
        raise InputError(f"{text!r} is not an override. Write key=value, as in seeds=[0,1] or train.steps=50.")
    if key in spec_keys:
        raw[key] = value if key in TEXT_KEYS and value != "null" else parse_yaml(value, key)
        return key
    if first == "grid":
        _own_copy(raw, "grid")[rest] = parse_yaml(value, key)
        return key
    if first == "arms":
        _set_in_arms(_own_copy(raw, "arms"), rest, value, notify)
        return key
    key = rest if first in ("base", "overrides") else key
    _set_config_key(_own_copy(raw, "overrides"), key, value)
    return f"overrides.{key}"


def _set_in_arms(arms: dict[Any, Any], place: str, value: str, notify: Callable[[str], None]) -> None:
    # A name may hold dots, or be a number.
    known = [name for name in arms if f"{place}.".startswith(f"{name}.")]
    name = max(known, key=lambda name: len(str(name)), default=place.partition(".")[0])
    if not known:
        notify(f"the command line adds an arm, {name}.")
    if key := place[len(str(name)) + 1 :]:
        _set_config_key(_own_copy(arms, name), key, value)
    else:
        arms[name] = parse_yaml(value, f"arms.{name}")


def _set_config_key(overrides: dict[str, Any], key: str, value: str) -> None:
    overrides.pop(key, None)  # so that it is applied last
    overrides |= parse_overrides([f"{key}={value}"])


def _own_copy(parent: dict[Any, Any], key: Any) -> dict[Any, Any]:
    """YAML aliases share their mappings."""
    if not isinstance(parent.get(key) or {}, dict):
        raise InputError(f"{key}: must hold keys and values, but is {parent[key]!r}.")
    parent[key] = dict(parent.get(key) or {})
    return parent[key]
