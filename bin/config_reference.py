"""The tables of docs/config.md, made from the schema: `python bin/config_reference.py docs/config.md`."""

import inspect
import json
import sys
from pathlib import Path

from pydantic.fields import FieldInfo

from grpo.config.data import Source
from grpo.config.keys import REWARD_KINDS, SOURCE_KEYS, all_keys, choices, description, marks, section_type
from grpo.config.schema import Config
from rewards.environments.settings import McpServer
from rewards.settings import RewardSettings

MARKER = "<!-- What follows is written by `python bin/config_reference.py docs/config.md`. -->\n"
HEADER = "| key | default | allowed | affects | meaning |\n|---|---|---|---|---|"
SOURCE_HEADING = """
### A source

These are the keys of an entry of `data.train`, `data.eval` or `supervised.data`.
An entry that is only a text is taken as its `path`.
"""
LISTS = (*SOURCE_KEYS, "data.examples", "environment.mcp")
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def with_tables(page: str) -> str:
    """The page with everything below its marker written anew."""
    lines = [page.partition(MARKER)[0] + MARKER.rstrip()]
    for key, field in Config.model_fields.items():
        section = section_type(field)
        introduction = f"\n{inspect.getdoc(section)}\n" if section else ""
        lines += [f"\n## `{key}`\n{introduction}", HEADER]
        if section is RewardSettings:
            lines += _reward_rows()
        elif section:
            inner = all_keys(section, f"{key}.").items()
            lines += [_row(k, f) for k, f in inner if k in LISTS or not (section_type(f) or _in_list(k))]
        else:
            lines.append(_row(key, field))
        if key == "data":
            lines += [SOURCE_HEADING, HEADER]
            lines += [_row(f"data.train.N.{name}", inner) for name, inner in Source.model_fields.items()]
        if key == "environment":
            lines += [_row(f"environment.mcp.N.{name}", inner) for name, inner in McpServer.model_fields.items()]
    return "\n".join(lines) + "\n"


def _in_list(key: str) -> bool:
    return key.startswith(tuple(f"{name}." for name in LISTS))


def _reward_rows() -> list[str]:
    """The keys that all rewards have, and then a table for each kind that has keys of its own."""
    common = RewardSettings.model_fields
    lines = [_row(f"rewards.N.{name}", field) for name, field in common.items()]
    for title, kind in REWARD_KINDS.items():
        own = {name: f for name, f in kind.model_fields.items() if name not in common}
        changed = [
            f"`{n}: {f.default:g}`"
            for n, f in kind.model_fields.items()
            if n in common and f.default != common[n].default
        ]
        if own:
            defaults = f"\nIts defaults are {', '.join(changed)}.\n" if changed else ""
            lines += [f"\n### Rewards: {title}\n{defaults}", HEADER]
            lines += [_row(f"rewards.N.{name}", field) for name, field in own.items()]
    return lines


def _row(key: str, field: FieldInfo) -> str:
    value = field.default
    default = "required" if field.is_required() else f"`{value if isinstance(value, str) else json.dumps(value)}`"
    allowed = [f"`{choice}`" for choice in choices(field)]
    for rule in field.metadata:
        allowed += [f"{sign} {getattr(rule, name)}" for name, sign in BOUNDS.items() if hasattr(rule, name)]
    affects = ", ".join(str(mark.name).lower() for mark in marks(field))
    meaning = description(field) or "None"  # which a test of the page looks for
    return f"| `{key}` | {default} | {', '.join(allowed)} | {affects} | {meaning} |"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
