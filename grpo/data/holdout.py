"""Keeping evaluation apart from training."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from grpo.data.problems import Problem, texts
from grpo.errors import InputError

_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


def fingerprint(problem: Problem, by: str) -> bytes:
    """Of what the user asks, whatever its case, spacing and system message, or `by` its numbers in any order."""
    content = problem.content
    asked = [m for m in content if m["role"] != "system"] if isinstance(content, list) else content
    text = " ".join(" ".join(texts(asked)).casefold().split())
    if by == "numbers" and (numbers := _NUMBER.findall(text)):
        text = repr(sorted(float(number.replace(",", "")) for number in numbers))
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def choose_held_out(problems: Sequence[Problem], fraction: float, by: str) -> set[bytes]:
    """Goes by the prompt alone, so neither the seed, nor the rows' order, nor a duplicate moves one across."""
    distinct = sorted({fingerprint(problem, by) for problem in problems})
    if len(distinct) < 2:
        raise InputError(f"data.eval_fraction: {problems[0].layout.name} has one prompt, so none can be held out.")
    return set(distinct[: min(max(round(len(distinct) * fraction), 1), len(distinct) - 1)])


def overlap(training: Iterable[Problem], held_out: Sequence[Problem], by: str) -> list[Problem]:
    seen = {fingerprint(p, by) for p in held_out}.intersection(fingerprint(p, by) for p in training)
    return [problem for problem in held_out if fingerprint(problem, by) in seen]
