"""YAML as people expect it: `1e-6` is a number, and a repeated key is an error."""

import re
from pathlib import Path
from typing import Any

import yaml

from grpo.config.text_files import open_text
from grpo.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 50_000  # with every alias written out

_EXPONENT = (
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    """Knows the same numbers, so that it quotes a text such as "1e5"."""


_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)


def read_yaml(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a config. Is it the right file?")
    with open_text(path, None, "Save it as UTF-8.") as file:
        text = file.read()
    return parse_yaml(text, str(path))


def parse_yaml(text: str, where: str) -> Any:
    try:
        _check_limits(text, where)
        _refuse_repeats(yaml.compose(text, _Loader), "", where)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: not valid YAML: {error.problem}.") from error
    except InputError:
        raise
    except ValueError as error:  # such as the date 2020-13-45
        raise InputError(f"{where}: {error}. Put the value in quotes.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{where}: not readable as text ({error}). Save it as UTF-8.") from error


def dump_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_limits(text: str, where: str) -> None:
    """Counts the parser's events before anything is built, as a few aliases can stand for billions of values."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the number of values under each, and their depth
    opened: list[tuple[str | None, int]] = []  # each unclosed collection's anchor, and the count at its start
    deepest, count = [0], 0
    for event in yaml.parse(text, _Loader):
        place = f"{where}, line {getattr(event.start_mark, 'line', 0) + 1}"
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in (anchor for anchor, _ in opened):
                raise InputError(f"{place}: the alias *{event.anchor} is inside its own anchor. Write the value out.")
            size, depth = anchors.get(event.anchor, (1, 0))
            count, deepest[-1] = count + size, max(deepest[-1], depth)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            deepest.append(0)
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), depth = opened.pop(), deepest.pop() + 1
            anchors[anchor], deepest[-1] = (count - start + 1, depth), max(deepest[-1], depth)
        if not isinstance(event, yaml.CollectionStartEvent):  # a collection is counted at its end
            count += 1
        if count > MAX_VALUES:
            raise InputError(f"{place}: with its aliases written out, over the limit of {MAX_VALUES:,} values.")
        if len(opened) + deepest[-1] > MAX_DEPTH:
            raise InputError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels.")


def _refuse_repeats(node: yaml.Node | None, prefix: str, where: str) -> None:
    """Aliases are followed, so `_check_limits` must have passed."""
    if isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            _refuse_repeats(item, f"{prefix}{position}.", where)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = f"{prefix}{key.value}", key.start_mark.line + 1
            if name in lines:
                raise InputError(f"{where}: {name} is given twice, on lines {lines[name]} and {line}. Keep one.")
            lines[name] = line
            _refuse_repeats(value, f"{name}.", where)
