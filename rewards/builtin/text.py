"""The small rewards that look only at a completion's text or length."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


def _is_text(gold: Any) -> bool:
    return isinstance(gold, str | int | float) and gold == gold and bool(str(gold).strip())  # NaN is an empty cell


def _same(given: str, gold: Any, ignore_case: bool) -> bool:
    if isinstance(gold, float):  # its spelling is lost: 2.50 is 2.5, and pandas makes 42.0 of 42
        return bool(re.fullmatch(r"\s*-?\d+(\.\d+)?([eE][-+]?\d+)?\s*", given)) and float(given) == gold
    given, gold = given.strip(), str(gold).strip()
    return given.casefold() == gold.casefold() if ignore_case else given == gold


@dataclass
class ExactMatch:
    ignore_case: bool

    def __call__(self, completion: str, without_reasoning: str, answer: Any, finished: bool = True) -> bool:
        return finished and any(_same(text, answer, self.ignore_case) for text in (without_reasoning, completion))

    def readable(self, gold: Any) -> bool:
        return _is_text(gold)


@dataclass
class Format:
    think_tag: str
    answer_tag: str | None

    def __call__(self, completion: str) -> bool:
        tags = [f"<{slash}{tag}>" for tag in (self.think_tag, self.answer_tag) if tag for slash in ("", "/")]
        # The chat template may have written the opening tag already.
        pieces = re.split(f"({'|'.join(tags)})", completion.strip().removeprefix(tags[0]))
        filled = [bool(text.strip()) for text in pieces[::2]]
        return pieces[1::2] == tags[1:] and filled == ([True, False, True, False] if self.answer_tag else [True, True])


class Regex:
    def __init__(self, pattern: str, full_match: bool, compare: bool, ignore_case: bool) -> None:
        self.pattern = re.compile(pattern, re.DOTALL | (re.IGNORECASE if ignore_case else 0))
        self.full_match, self.compare, self.ignore_case = full_match, compare, ignore_case
        if compare:
            self.readable = _is_text

    def __call__(self, completion: str, answer: Any = None, finished: bool = True) -> bool:
        found = [self.pattern.fullmatch(completion.strip())] if self.full_match else self.pattern.finditer(completion)
        last = [None, *found][-1]
        if last is None or not self.compare:
            return last is not None
        group = min(self.pattern.groups, 1)
        is_cut = not finished and not last.string[last.end(group) :].strip()  # "42" may be the start of 425
        return not is_cut and _same(last[group] or "", answer, self.ignore_case)


def length(limit: int, free: int, unit: str) -> Callable[..., float]:
    """The result names only what it counts, so that characters can be counted without a tokenizer."""

    def score(count: int) -> float:
        return 1.0 if count <= free else 0.0 if count >= limit else (limit - count) / (limit - free)

    if unit == "tokens":
        return lambda completion_ids: score(len(completion_ids))
    return lambda completion: score(len(completion))


def repetition(ngram: int, unit: str) -> Callable[..., float]:
    def score(items: Sequence[object]) -> float:
        runs = [tuple(items[i : i + ngram]) for i in range(len(items) - ngram + 1)]
        return len(set(runs)) / len(runs) if runs else 1.0

    if unit == "tokens":
        return lambda completion_ids: score(completion_ids)
    return lambda completion: score(completion.casefold().split())
