"""Finds a model's reasoning in what it wrote. Rewards and tool calls count only what lies outside it."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

# A tag in any style is one of reasoning if its name says so: <think>, [THINK], <|begin_of_thought|>, </seed:think>.
_TAG = re.compile(
    r"(?:[<◁]\|?|\[(?=/?[A-Z_]+\]))(?i:(?P<closes>/|end_)?(?:[a-z]{1,12}[_:-]){0,3}?"
    r"(?P<name>think|thought|reasoning|scratch|working|analysis|reflection)(?:ing|s|_?pad|_out|_process)?"
    r"(?:_(?:start|begin|(?P<ends>end)))?)(?:\|?[>▷]|\])"
)
FINAL_CHANNEL = "<|channel|>final<|message|>"


Markers = tuple[str, str]  # the patterns that open and close a model's own reasoning
_CHANNELS = (  # gpt-oss's and Gemma 4's, whose tokenizers may not describe them
    (r"<\|channel\|>analysis<\|message\|>", r"<\|end\|>"),
    (r"<\|channel>thought\n", r"<channel\|>"),
)


class Thought(NamedTuple):
    """Where a piece of reasoning lies in a text. Without an opening marker, it starts where the text does."""

    start: int  # of the opening marker
    inside: int  # the end of that marker
    close: int  # the start of the closing marker, or the text's end
    end: int
    closed: bool = True


def described_markers(response_template: Any) -> Markers | None:
    """The markers in a tokenizer's `response_template`, if it has a field for reasoning."""
    fields = response_template.get("fields", {}) if isinstance(response_template, dict) else {}
    field: dict[str, Any] = next((field for name, field in fields.items() if re.match("think|reasoning", name)), {})

    def pattern(key: str) -> str:
        literals = field.get(key) or []
        return field.get(f"{key}_pattern") or "|".join(
            map(re.escape, [literals] if type(literals) is str else literals)
        )

    # An opening that only looks ahead for the closing says that the chat template has opened the reasoning.
    return (pattern("open").partition("(?=")[0], pattern("close")) if pattern("close") else None


def find_thoughts(text: str, before: str = "", markers: Markers | None = None) -> list[Thought]:
    """The pieces of reasoning, in order. `before` is what the model read, whose end may have opened the first."""
    thoughts: list[Thought] = []
    opened, start, inside = next((name for _, name, _ in _marks(opening_of(before, markers), markers)), None), 0, 0
    for found, name, closes in _marks(text, markers):
        if thoughts and found.start() < thoughts[-1].end:  # one marker, which two patterns match
            continue
        if not closes and opened is None:
            opened, start, inside = name, found.start(), found.end()
        elif closes and name == opened:
            thoughts.append(Thought(start, inside, *found.span()))
            opened = None
        elif closes and opened is None and name not in _CHANNELS:  # <|end|> ends other things too
            thoughts = [Thought(*(thoughts[0][:2] if thoughts and not thoughts[0].start else (0, 0)), *found.span())]
    return thoughts + [Thought(start, inside, len(text), len(text), closed=False)] * (opened is not None)


def opening_of(prompt: str, markers: Markers | None = None) -> str:
    """The end of a prompt, from the marker on with which the chat template has opened the reasoning."""
    tail = prompt[-100:]
    marks = (found for found, _, closes in _marks(tail, markers) if not closes and not tail[found.end() :].strip())
    return next((tail[found.start() :] for found in marks), "")


def without_reasoning(text: str, before: str = "", markers: Markers | None = None) -> str:
    """What follows the reasoning or, if nothing does, what precedes it. It is empty if the reasoning never ends."""
    if thoughts := find_thoughts(text, before, markers):
        after = text[thoughts[-1].end :]
        text = after if after.strip() or not thoughts[-1].closed else text[: thoughts[0].start]
    if FINAL_CHANNEL in text:
        text = re.sub(r"<\|(?:return|end)\|>\s*\Z", "", text.rpartition(FINAL_CHANNEL)[2])
    return text


def _marks(text: str, markers: Markers | None) -> list[tuple[re.Match[str], str | Markers, bool]]:
    """Each marker in the text, with what pairs it with its counterpart, and whether it closes."""
    marks: list[tuple[re.Match[str], str | Markers, bool]] = [
        (found, found["name"].lower(), bool(found["closes"] or found["ends"]))
        for found in (_TAG.finditer(text) if "<" in text or "[" in text or "◁" in text else ())
    ]
    for pair in [*(_CHANNELS if "<|" in text or "|>" in text else ()), *filter(None, [markers])]:
        for closes, pattern in enumerate(map(_compiled, pair)):
            marks += [(found, pair, bool(closes)) for found in pattern.finditer(text) if found[0].strip()]
    return sorted(marks, key=lambda mark: mark[0].start())


@lru_cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern or "(?!)", re.DOTALL)
