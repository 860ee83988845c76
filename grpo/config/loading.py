"""Makes a checked `Config` from a YAML file, a recipe's name or a mapping, with overrides on top."""

import contextlib
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from grpo.config.data import (
    PYTHON_ROWS,
    spell_out_sources,
)
from grpo.config.error_messages import explain, explain_flag, nearest
from grpo.config.keys import SOURCE_KEYS, all_keys, holds_text, section_type
from grpo.config.paths import entries_at, environment_sections, make_paths_absolute, text_at
from grpo.config.schema import Config
from grpo.config.yaml_text import parse_yaml, read_yaml
from grpo.errors import InputError, logger
from rewards.settings import spell_out_reward

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
ConfigOverrides = Iterable[str] | Mapping[str, Any]

# Both keys give the run's length, so overriding one removes the other.
_REPLACES = {"train.steps": "passes", "train.passes": "steps"}
_QUOTABLE = {"int_type": int, "float_type": float, "bool_type": bool}  # the keys are pydantic's error types

_PACKAGE = Path(__file__).resolve().parent.parent
# The recipes are inside the package once it is installed, and beside it in a checkout.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(
    source: ConfigSource,
    overrides: ConfigOverrides = (),
    rewards: Any = None,
    data: Any = None,
    eval_data: Any = None,
    data_key: str = "data.train",
) -> Config:
    """Checks a YAML file, a shipped recipe or a mapping, with the other arguments on top, as `grpo.train` takes them.

    Raises InputError, naming each key that is wrong. Paths in the result are absolute.
    """
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list: [{overrides!r}].")
    settings = _copy(source) if isinstance(source, Mapping) else read_settings(os.fspath(source))
    if rewards is not None:
        settings["rewards"] = _copy(rewards if isinstance(rewards, list | tuple) else [rewards])
    given = _python_rows(data, eval_data, data_key)
    sources: dict[str, Any] = {
        key: [{"path": PYTHON_ROWS, "label": label} for label in sets] for key, sets in given.items()
    }
    if "data.eval" in given:
        sources["data.eval_fraction"] = None
    changes = dict(dotted(overrides)) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    _drop_settings_of_replaced_model(settings.get("model"), changes)
    config = validate(overridden(overridden(settings, sources, Path.cwd()), changes, Path.cwd()))
    for key, sets in given.items():
        entries = [entry for entry in attrgetter(key)(config) or [] if entry.path == PYTHON_ROWS]
        if len(entries) != len(sets):
            raise InputError(f"{key} is given both as rows and as an override. Remove one.")
        for entry, rows in zip(entries, sets.values(), strict=True):
            entry.attach_rows(rows)
    return config


def _drop_settings_of_replaced_model(model: Any, changes: Mapping[str, Any]) -> None:
    if not isinstance(model, dict) or "model.name" not in changes or changes["model.name"] == model.get("name"):
        return
    for key in ("adapter", "revision"):
        if model.get(key) and f"model.{key}" not in changes:
            logger.warning(
                f"the config's model.{key} is left out, as model.name is overridden. To keep it, override it too."
            )
            del model[key]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def read_settings(name: str) -> dict[str, Any]:
    path = _find(name)
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold keys and values, with at least model, data and rewards.")
    return overridden(settings, {}, path.absolute().parent)


def _find(name: str) -> Path:
    if os.path.isfile(name):
        return Path(name)
    if name.startswith("-"):
        raise InputError(explain_flag(name.partition("=")[0]))
    recipes = recipe_names()
    if name in recipes:
        return RECIPES / f"{name}.yaml"
    raise InputError(
        f"{name} is neither a config file nor a shipped recipe. The nearest recipe is "
        f"{nearest(name, recipes)}; there are: {', '.join(recipes)}."
    )


# OmegaConf's dot lists would not do here. They parse every value as YAML and expand `${...}`, which corrupts prompt
# templates and regular expressions, and they cannot add an entry to a list.
def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if key.startswith("-"):
            raise InputError(explain_flag(key))
        if not equals or not all(key.split(".")):
            raise InputError(f"{override!r} is not an override. Write key=value, as in train.steps=50.")
        if key in parsed:
            raise InputError(f"{key} is overridden twice. Keep one.")
        # Text is taken as typed: YAML would read `{question}` as a mapping and `007` as 7.
        parsed[key] = text if holds_text(key, text) and text != "null" else parse_yaml(text, key)
    return parsed


def dotted(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested overrides into dotted keys, so that a section keeps the keys that they do not name."""
    for name, value in overrides.items():
        field = all_keys().get(key := f"{prefix}{name}")
        section = section_type(field) if field else None
        if isinstance(value, Mapping) and field and section and field.annotation in (section, section | None):
            yield from dotted(value, f"{key}.")
        else:
            yield key, value


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A copy with the dotted keys set. Paths that are still relative are taken from `folder`."""
    result = _copy(settings)  # this also unshares YAML aliases, so that an override changes only one use
    _spell_out(result)
    for key, value in overrides.items():
        _assign(result, key, _copy(value))
        _spell_out(result)
        if key in _REPLACES and value is not None and f"train.{_REPLACES[key]}" not in overrides:
            result["train"].pop(_REPLACES[key], None)
    make_paths_absolute(result, folder)
    return result


def _assign(settings: dict[str, Any], key: str, value: Any) -> None:
    parts = key.split(".")
    node: Any = settings
    for depth, part in enumerate(parts):
        here = ".".join(parts[:depth])
        slot: str | int = part
        if isinstance(node, list):
            if not part.isdecimal() or int(part) > len(node):
                raise InputError(
                    f"{key}: {here} is a list of {len(node)}. Follow it with a position from 0, "
                    f"or with {len(node)} to add an entry."
                )
            slot = int(part)
            if slot == len(node):
                node.append(None)
        elif isinstance(node, dict):
            node.setdefault(part, None)
        else:
            raise InputError(f"{key}: {here} is the value {node!r} and has no keys. Write {here}=VALUE.")
        if depth == len(parts) - 1:
            node[slot] = value
        elif node[slot] is None:
            node[slot] = [] if parts[depth + 1].isdecimal() else {}
        node = node[slot]


def _spell_out(settings: dict[str, Any]) -> None:
    """Turns short forms into lists of mappings, so that an override can reach into them."""
    for name, key in (each.split(".") for each in SOURCE_KEYS):
        if isinstance(section := settings.get(name), dict) and section.get(key) is not None:
            section[key] = spell_out_sources(section[key])
    if isinstance(rewards := settings.get("rewards"), list):
        settings["rewards"] = [spell_out_reward(entry) for entry in rewards]
    for environment in environment_sections(settings):
        for program in (environment, *entries_at(environment, "mcp")):
            if line := text_at(program, "command"):
                with contextlib.suppress(ValueError):  # validation then asks for a list
                    program["command"] = shlex.split(line)
        if environment.get("tools") is None:
            environment.pop("tools", None)
        elif not isinstance(environment["tools"], list):
            environment["tools"] = [environment["tools"]]


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def validate(settings: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        if (unquoted := _unquoted(settings, error)) is None:
            raise InputError(explain(error)) from None
    return validate(unquoted)


def _unquoted(settings: Mapping[str, Any], error: ValidationError) -> dict[str, Any] | None:
    """A copy with texts such as "50" and "true" converted where no text is allowed, or None if there are none."""
    result, changed = _copy(settings), False
    for problem in error.errors():
        if isinstance(text := problem["input"], str) and (kind := _QUOTABLE.get(problem["type"])):
            if kind is bool and text.lower() not in ("true", "false"):
                continue
            with contextlib.suppress(ValidationError, LookupError, TypeError):
                section = reduce(getitem, problem["loc"][:-1], result)
                if section[problem["loc"][-1]] == text:
                    section[problem["loc"][-1]] = TypeAdapter(kind).validate_python(text)
                    changed = True
    return result if changed else None


def _python_rows(data: Any, eval_data: Any, data_key: str) -> dict[str, dict[str | None, Any]]:
    """The rows that were passed from Python, by the key that they replace and then by their label."""
    given: dict[str, dict[str | None, Any]] = {}
    if data is not None:
        _check_python_rows(data, "data")
        given[data_key] = {None: data}
    if eval_data is not None:
        given["data.eval"] = dict(eval_data) if isinstance(eval_data, Mapping) else {None: eval_data}
        for rows in given["data.eval"].values():
            _check_python_rows(rows, "eval_data")
    return given


def _check_python_rows(rows: Any, argument: str) -> None:
    """A `datasets.Dataset` is recognised by its attributes, because importing `datasets` is slow."""
    if isinstance(rows, Sequence) and not isinstance(rows, str | bytes):
        return
    if isinstance(rows, Mapping):
        fix = f"Choose one of its splits ({', '.join(map(str, rows))}), or for columns use Dataset.from_dict."
    elif hasattr(rows, "with_format") and hasattr(rows, "num_rows"):
        return
    elif hasattr(rows, "iloc"):
        fix = 'For a DataFrame, pass frame.to_dict("records").'
    elif hasattr(rows, "__iter__") and not isinstance(rows, str | bytes):
        fix = "A stream has no length and cannot be resumed, so make a list of its rows."
    else:
        fix = "A file's path goes into the config, as data.train or data.eval."
    raise InputError(f"{argument} must be a datasets.Dataset or a list of rows, and is a {type(rows).__name__}. {fix}")
