"""The places where settings, not yet validated, name files and the user's code."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from grpo.config.data import (
    ARITHMETIC,
    CHAINS,
    GYM_PREFIX,
    TASKSET_PREFIX,
    file_suffix,
    is_template_text,
)
from grpo.config.keys import SOURCE_KEYS
from rewards.environments.records import TOOL_CONFIG_SUFFIXES


def environment_sections(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The config's `environment` and those of its sources, as the mappings themselves."""
    sources = (source for key in ("train", "eval") for source in entries_at(settings.get("data"), key))
    sections = (holder.get("environment") for holder in (settings, *sources) if isinstance(holder, Mapping))
    return [section for section in sections if isinstance(section, dict)]


def rename_code(settings: Mapping[str, Any], rename: Callable[[str], str]) -> None:
    """Replaces, in place, each text that names the user's code: a reward, a tool, a factory, an agent or a plug-in."""
    environments, algorithm = environment_sections(settings), settings.get("algorithm")
    kl = algorithm.get("kl") if isinstance(algorithm, dict) else None
    plugins: list[tuple[list[Any], str]] = [([algorithm], "advantage"), ([algorithm], "surrogate"), ([kl], "term")]
    own = [(entries_at(settings, "rewards"), "function"), (environments, "factory"), (environments, "agent")]
    own += [(environments, "verifiers")]
    for sections, key in (*own, *plugins):
        for section in sections:
            if name := text_at(section, key):
                section[key] = rename(name)
    for section in environments:
        if tools := entries_at(section, "tools"):
            section["tools"] = [rename(tool) if isinstance(tool, str) else tool for tool in tools]


def make_paths_absolute(settings: dict[str, Any], base: Path) -> None:
    """The settings are not validated yet, so a value of the wrong type is left for validation to explain."""

    def absolute(path: str) -> str:
        return os.path.abspath(base / os.path.expanduser(path))

    def absolute_code(name: str) -> str:
        if name.endswith(TOOL_CONFIG_SUFFIXES) and ".py:" not in name:
            return absolute(name)
        module, _, function = name.rpartition(":")
        # A module in the base folder takes precedence over an installed one of the same name.
        stem = module.replace(".", "/")
        for file in [module] if module.endswith(".py") else [f"{stem}/__init__.py", f"{stem}.py"]:
            if module and (file == module or os.path.isfile(base / file)):
                return f"{absolute(file)}:{function}"
        return name

    def absolute_taskset(name: str) -> str:
        """A file, a package or a project's folder there takes precedence over an installed taskset."""
        path = Path(absolute(name))
        module = path.name.replace("-", "_")
        files = [path / "__init__.py"]
        files += [folder / file for folder in (path, path.parent) for file in (f"{module}/__init__.py", f"{module}.py")]
        return str(path) if name.endswith(".py") else next(map(str, filter(os.path.isfile, files)), name)

    data = settings.get("data")
    sections = (each.split(".") for each in SOURCE_KEYS)
    sources = [source for name, key in sections for source in entries_at(settings.get(name), key)]
    rewards = entries_at(settings, "rewards")
    places: list[tuple[Any, str]] = [
        *((settings.get("model"), key) for key in ("name", "reference", "adapter")),
        (settings.get("teacher"), "name"),
        *((s, "path") for s in sources),
        *((r, "model") for r in rewards if text_at(r, "name") == "reward_model"),  # a judge's is a name on its server
    ]
    for section, key in places:
        name = text_at(section, key)
        explicit = name.startswith((".", "~")) or "*" in name or file_suffix(name)
        generated = name in (ARITHMETIC, CHAINS) or name.startswith((GYM_PREFIX, TASKSET_PREFIX))
        if name and not generated and (explicit or os.path.exists(base / name)):  # any other name is a hub id
            section[key] = absolute(name)
    for source in (source for source in sources if text_at(source, "path").startswith(TASKSET_PREFIX)):
        source["path"] = TASKSET_PREFIX + absolute_taskset(source["path"].removeprefix(TASKSET_PREFIX))
    for section in (section for section in environment_sections(settings) if text_at(section, "verifiers")):
        section["verifiers"] = absolute_taskset(section["verifiers"])
    if (template := text_at(data, "chat_template")) and not is_template_text(template):
        settings["data"]["chat_template"] = absolute(template)
    if text_at(settings, "output_dir"):
        settings["output_dir"] = absolute(settings["output_dir"])
    rename_code(settings, absolute_code)
    for program in (
        each for section in environment_sections(settings) for each in (section, *entries_at(section, "mcp"))
    ):
        if words := entries_at(program, "command"):
            is_file = [isinstance(word, str) and os.path.isfile(absolute(word)) for word in words]
            program["command"] = [absolute(word) if found else word for word, found in zip(words, is_file, strict=True)]


def entries_at(section: Any, key: str) -> list[Any]:
    value = section.get(key) if isinstance(section, dict) else None
    return value if isinstance(value, list) else []


def text_at(section: Any, key: str) -> str:
    value = section.get(key) if isinstance(section, dict) else None
    return value if isinstance(value, str) else ""
