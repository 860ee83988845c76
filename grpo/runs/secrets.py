"""Keeping secrets out of the run folder and the rewards' messages: values of `${NAME}`, and of secret settings."""

import base64
import contextlib
import copy
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from grpo.config.schema import Config
from rewards.records import VARIABLE, Score
from rewards.secret_fields import (
    SHORTEST,
    Place,
    dotted_keys,
    is_credential,
    is_written_out,
    leaves,
    lies_in,
    names_a_credential,
    url_credentials,
)
from rewards.settings import PartSettings
from rewards.user_code import UserCode, running

SHORTEST_PREFIX = 12  # this much of a secret is hidden even if a message has cut off the rest
LONGEST_TEXT = 2000  # characters of each text that a reward returns
HIDDEN = "[hidden]"
FREE_FORM = ("settings", "parameters")  # the user chooses the keys in these


@dataclass(frozen=True)
class SavedConfig:
    """The config.yaml of a run that is resumed."""

    settings: Any = None
    # The variables that replace its secrets. None if run.json does not list them: any `${GRPO_…}` then counts.
    variables: Collection[str] | None = ()

    def placeholders(self) -> dict[Place, str]:
        found = ((place, VARIABLE.fullmatch(str(value))) for place, value in _own_settings(self.settings))
        names = {place: match[1] for place, match in found if match and match[1].startswith("GRPO_")}
        return {place: name for place, name in names.items() if self.variables is None or name in self.variables}


@dataclass
class Secrets:
    """A config's secrets. A Place is a path of keys from the top of the config."""

    written: dict[Place, str | int] = field(default_factory=dict)  # those that the config spells out
    placeholders: dict[Place, str] = field(default_factory=dict)  # the variable that config.yaml has for each
    undeclared: list[Place] = field(default_factory=list)  # hidden only because the earlier config.yaml hid them
    variables: list[str] = field(default_factory=list)  # for run.json: every placeholder that this folder has used
    values: list[str] = field(default_factory=list)  # the texts to remove from messages, the longest first

    def hide(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a copy of a dumped config in which each written secret is replaced by its `${NAME}`."""
        hidden = copy.deepcopy(dict(settings))
        for place, value in list(_own_settings(hidden)):
            if place in self.written and value == self.written[place]:
                holder: Any = hidden
                for key in place[:-1]:
                    holder = holder[key]
                holder[place[-1]] = f"${{{self.placeholders[place]}}}"
        return hidden

    def scrub(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, HIDDEN)
        for value in self.values:
            text = _hide_truncated(text, value)
        return text

    def reward_texts(self, score: Score) -> dict[str, dict[str, str]]:
        """The `reward_texts` field of a saved sample, scrubbed and cut to length. Empty if the rewards gave no text."""
        texts = {self.scrub(name): self.scrub(text) for name, text in score.texts.items()}
        cut = {name: t if len(t) <= LONGEST_TEXT else f"{t[: LONGEST_TEXT - 1]}…" for name, t in texts.items()}
        return {"reward_texts": cut} if cut else {}


def find_secrets(config: Config, earlier: SavedConfig | None = None) -> Secrets:
    """A value that the saved config.yaml hid stays hidden, whether or not this config declares it secret."""
    earlier, secrets = earlier or SavedConfig(), Secrets()
    settings, before = dict(_own_settings(config.model_dump())), earlier.placeholders()
    # By key and not by place, as a reward or an item of a list may have moved.
    left_out = {dotted_keys(place) for place in before}
    saved = {(dotted_keys(place), value) for place, value in _own_settings(earlier.settings) if isinstance(value, str)}
    values = []
    for place, value in settings.items():
        if not is_written_out(value):
            continue
        key, inner = dotted_keys(place), _inner(place)
        names = _secret_fields(config, place[: -len(inner)])  # one with a position is for that item of a list alone
        declared = ".".join(map(str, inner)) in names or any(lies_in(inner, name) for name in names)
        declared |= inner[0] in FREE_FORM and is_credential(inner[1:], value)
        # A built-in's value that config.yaml already holds stays there, or that file could not resume the run again.
        is_saved = (key, value) in saved and not (declared and inner[0] in FREE_FORM)
        if declared or (key in left_out and not is_saved):
            values.append(str(value))
            if not is_saved:
                secrets.written[place] = value
                secrets.placeholders[place] = before.get(place) or _new_variable(place, secrets, before.values())
                if not declared:
                    secrets.undeclared.append(place)
    used = set(VARIABLE.findall(repr(list(settings.values()))))
    values += [value for name, value in os.environ.items() if name in used or names_a_credential(name)]
    secrets.variables = sorted({*before.values(), *secrets.placeholders.values()})
    secrets.values = sorted({s for value in values for s in _quoted_forms(value) if len(s) >= SHORTEST}, key=len)[::-1]
    return secrets


def start_user_code(config: Config, keep_going: bool = False) -> contextlib.AbstractContextManager[UserCode]:
    """The config's rewards and environments, whose notes and errors show none of its secrets."""
    return running(config.rewards, config.environments, keep_going, find_secrets(config).scrub)


def _inner(place: Place) -> Place:
    """The keys below the reward or the environment that the place lies in. It is empty for any other place."""
    match place:
        case ("rewards", _, *inner) | ("environment", *inner) | ("data", _, _, "environment", *inner):
            return tuple(inner)
    return ()


def _own_settings(settings: Any) -> Iterator[tuple[Place, Any]]:
    """Each value in the rewards and the environments of a dumped config, with its place."""
    return ((place, value) for place, value in leaves(settings) if _inner(place))


def _secret_fields(config: Config, place: Place) -> list[str]:
    """Those of the reward or the environment at that place."""
    part: Any = config
    for key in place:
        part = part[key] if isinstance(key, int) else getattr(part, key)
    return part.secret_fields() if isinstance(part, PartSettings) else []


def _new_variable(place: Place, secrets: Secrets, earlier: Iterable[str]) -> str:
    """Two secrets never share a variable, or a resume from config.yaml would send a server another's key."""
    key = dotted_keys(_inner(place))
    name = "GRPO_" + re.sub("[^A-Z0-9]+", "_", (key.partition(".")[2] or key).upper())
    taken = {*earlier, *secrets.placeholders.values()}
    return next(free for free in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 2))) if free not in taken)


def _quoted_forms(value: str) -> Iterator[str]:
    """The value and its secret parts, as an error or a server's reply may quote them."""
    value = value.strip() or value  # a key that was read from a file may end with a line break, which is not sent
    parts = [value, *re.findall(r"^\w+ (\S+)$", value), *re.findall(r"=([^\s;&]+)", value)]  # Bearer KEY, session=KEY
    if "://" in value:
        parts += [part for found in url_credentials(value) for part in (found, unquote(found))]
        if login := re.match(r"[^/]*//([^/?#:]*):?([^/?#]*)@", value):
            with contextlib.suppress(UnicodeError):  # it is sent as a header, in this form
                parts.append(base64.b64encode(unquote(f"{login[1]}:{login[2]}").encode()).decode())
    return (spelling for part in parts for spelling in (part, repr(part)[1:-1], json.dumps(part)[1:-1]))


def _hide_truncated(text: str, value: str) -> str:
    """A message that was cut to length may end, or end a quotation, in the middle of a secret."""
    start = text.find(value[:SHORTEST_PREFIX]) if len(value) > SHORTEST_PREFIX else -1
    while start >= 0:
        end = start + len(os.path.commonprefix([text[start : start + len(value)], value]))  # noqa: RUF071 (not paths)
        if end == len(text) or text.startswith(("'", '"', "...", " …"), end):
            text = text[:start] + HIDDEN + text[end:]
        start = text.find(value[:SHORTEST_PREFIX], start + 1)
    return text
