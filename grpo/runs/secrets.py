"""Keeping secrets out of the run folder: `${NAME}`, and what a reward's entry declares to be secret."""

import base64
import contextlib
import copy
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any
from urllib.parse import unquote

from grpo.config.schema import Config
from rewards.records import VARIABLE, Score
from rewards.settings import Place, dotted_keys, is_written_out, leaves, lies_in, url_credentials

# The process's own tokens, such as HF_TOKEN. This only removes their values from messages, and decides no setting.
_TOKEN_VARIABLE = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|API_?KEY|AUTHORI[SZ]ATION|COOKIE|(HF|AUTH|ACCESS)_?TOKEN"
    r"|(TOKEN|(^|_)(KEYS?|AUTH|PASS|SIG|SIGNATURE)|_PWD)(_?\d+)?$",
    re.IGNORECASE,
)
SHORTEST = 6  # a shorter value would turn up in a message by chance
SHORTEST_BEGINNING = 12  # of a secret that a message has cut short
LONGEST_TEXT = 2000  # characters of each text that a reward returns
HIDDEN = "[hidden]"


@dataclass(frozen=True)
class Earlier:
    """The rewards in the config.yaml of a run that is resumed."""

    rewards: Any = None
    # The variables that stand for its secrets. A folder that has no list of them may have any `${GRPO_…}`.
    variables: Collection[str] | None = ()

    def stand_ins(self) -> dict[Place, str]:
        found = ((place, VARIABLE.fullmatch(str(value))) for place, value in leaves(self.rewards))
        names = {place: match[1] for place, match in found if match and match[1].startswith("GRPO_")}
        return {place: name for place, name in names.items() if self.variables is None or name in self.variables}


@dataclass
class Secrets:
    """A config's secrets. Places begin with the reward's position in the list."""

    written: dict[Place, str] = field(default_factory=dict)  # those that the config spells out
    stand_ins: dict[Place, str] = field(default_factory=dict)  # the variable that config.yaml has for each
    undeclared: list[Place] = field(default_factory=list)  # hidden only because the earlier config.yaml hid them
    variables: list[str] = field(default_factory=list)  # for run.json: all that have stood for one in this folder
    values: list[str] = field(default_factory=list)  # all that messages must not hold, the longest first

    def hide(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A config's dump, with a variable wherever it spells out one of these secrets."""
        hidden = copy.deepcopy(dict(settings))
        for place, value in list(leaves(hidden.get("rewards"))):
            if place in self.written and value == self.written[place]:
                holder = hidden["rewards"]
                for key in place[:-1]:
                    holder = holder[key]
                holder[place[-1]] = f"${{{self.stand_ins[place]}}}"
        return hidden

    def scrub(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, HIDDEN)
        for value in self.values:
            text = _without_beginnings(text, value)
        return text

    def reward_texts(self, score: Score) -> dict[str, dict[str, str]]:
        """The field that a saved sample has if its rewards said something beside their scores."""
        texts = {self.scrub(name): self.scrub(text) for name, text in score.texts.items()}
        cut = {name: t if len(t) <= LONGEST_TEXT else f"{t[: LONGEST_TEXT - 1]}…" for name, t in texts.items()}
        return {"reward_texts": cut} if cut else {}


def find_secrets(config: Config, earlier: Earlier | None = None) -> Secrets:
    """What the earlier config.yaml left out stays out, whether or not this config declares it."""
    earlier, secrets = earlier or Earlier(), Secrets()
    rewards, before = config.model_dump()["rewards"], earlier.stand_ins()
    # By key and not by place, as a reward or an item of a list may have moved.
    left_out = {dotted_keys(place) for place in before}
    saved = {(dotted_keys(place), value) for place, value in leaves(earlier.rewards) if isinstance(value, str)}
    values = []
    for place, value in leaves(rewards):
        if not is_written_out(value):
            continue
        key, reward = dotted_keys(place), config.rewards[int(place[0])]
        declared = any(lies_in(place, name) for name in reward.secret_fields())
        # A built-in's value that config.yaml already holds stays there, or that file could not resume the run again.
        is_saved = (key, value) in saved and not (declared and place[1] == "settings")
        if declared or (key in left_out and not is_saved):
            values.append(value)
            if not is_saved:
                secrets.written[place] = value
                secrets.stand_ins[place] = before.get(place) or _new_variable(place, secrets, before.values())
                secrets.undeclared += [place] * (not declared)
    used = set(VARIABLE.findall(repr(rewards)))
    values += [value for name, value in os.environ.items() if name in used or _TOKEN_VARIABLE.search(name)]
    secrets.variables = sorted({*before.values(), *secrets.stand_ins.values()})
    secrets.values = sorted({s for value in values for s in _spellings(value) if len(s) >= SHORTEST}, key=len)[::-1]
    return secrets


def _new_variable(place: Place, secrets: Secrets, earlier: Iterable[str]) -> str:
    """Two secrets never share one, or a resume from config.yaml would send a server another's key."""
    key = dotted_keys(place)
    name = "GRPO_" + re.sub("[^A-Z0-9]+", "_", (key.partition(".")[2] or key).upper())
    taken = {*earlier, *secrets.stand_ins.values()}
    return next(free for free in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 2))) if free not in taken)


def _spellings(value: str) -> Iterator[str]:
    """The value and its secret parts, as an error or a server's reply may quote them."""
    parts = [value, *re.findall(r"^\w+ (\S+)$", value), *re.findall(r"=([^\s;&]+)", value)]  # Bearer KEY, session=KEY
    if "://" in value:
        parts += [part for found in url_credentials(value) for part in (found, unquote(found))]
        if login := re.match(r"[^/]*//([^/?#:]*):?([^/?#]*)@", value):
            with contextlib.suppress(UnicodeError):  # it is sent as a header, in this form
                parts.append(base64.b64encode(unquote(f"{login[1]}:{login[2]}").encode()).decode())
    return (spelling for part in parts for spelling in (part, repr(part)[1:-1], json.dumps(part)[1:-1]))


def _without_beginnings(text: str, value: str) -> str:
    """A message that was cut to length may end, or end a quotation, in the middle of a secret."""
    start = text.find(value[:SHORTEST_BEGINNING]) if len(value) > SHORTEST_BEGINNING else -1
    while start >= 0:
        end = start + sum(takewhile(bool, map(eq, text[start : start + len(value)], value)))
        if end == len(text) or text.startswith(("'", '"', "...", " …"), end):
            text = text[:start] + HIDDEN + text[end:]
        start = text.find(value[:SHORTEST_BEGINNING], start + 1)
    return text
