"""Making a config's paths absolute. Anything of the wrong type is left for validation to explain."""

import os
from pathlib import Path
from typing import Any

from grpo.data.settings import ARITHMETIC, GYM_PREFIX, file_suffix, is_template_text


def anchor_paths(settings: dict[str, Any], base: Path) -> None:
    def absolute(path: str) -> str:
        return os.path.abspath(base / os.path.expanduser(path))

    data = settings.get("data")
    sources = [source for key in ("train", "eval") for source in _entries(data, key)]
    rewards = _entries(settings, "rewards")
    places: list[tuple[Any, str]] = [
        *((settings.get("model"), key) for key in ("name", "reference", "adapter")),
        *((s, "path") for s in sources),
        *((r, "model") for r in rewards),
    ]
    for section, key in places:
        name = _text(section, key)
        explicit = name.startswith((".", "~")) or "*" in name or file_suffix(name)
        generated = name == ARITHMETIC or name.startswith(GYM_PREFIX)
        if name and not generated and (explicit or os.path.exists(base / name)):  # or else a hub id
            section[key] = absolute(name)
    if (template := _text(data, "chat_template")) and not is_template_text(template):
        settings["data"]["chat_template"] = absolute(template)
    if _text(settings, "output_dir"):
        settings["output_dir"] = absolute(settings["output_dir"])
    for reward in rewards:
        place, _, function = _text(reward, "function").rpartition(":")
        # A module that lies here is this one, whatever is installed under its name.
        files = [place] if place.endswith(".py") else [place.replace(".", "/") + end for end in (".py", "/__init__.py")]
        for file in files:
            if place and (file == place or os.path.isfile(base / file)):
                reward["function"] = f"{absolute(file)}:{function}"


def _entries(section: Any, key: str) -> list[Any]:
    value = section.get(key) if isinstance(section, dict) else None
    return value if isinstance(value, list) else []


def _text(section: Any, key: str) -> str:
    value = section.get(key) if isinstance(section, dict) else None
    return value if isinstance(value, str) else ""
