"""Keeping evaluation apart from training."""

import hashlib
from collections.abc import Iterable, Sequence

from grpo.data.problems import Problem, texts
from grpo.errors import InputError


def fingerprint(problem: Problem) -> bytes:
    """Of what the user asks, whatever its case, spacing and system message."""
    content = problem.content
    asked = [m for m in content if m["role"] != "system"] if isinstance(content, list) else content
    return hashlib.blake2b(" ".join(" ".join(texts(asked)).casefold().split()).encode(), digest_size=12).digest()


def choose_held_out(problems: Sequence[Problem], fraction: float) -> set[bytes]:
    """Goes by the prompt alone, so neither the seed, nor the rows' order, nor a duplicate moves one across."""
    distinct = sorted(set(map(fingerprint, problems)))
    if len(distinct) < 2:
        raise InputError(f"data.eval_fraction: {problems[0].layout.name} has one prompt, so none can be held out.")
    return set(distinct[: min(max(round(len(distinct) * fraction), 1), len(distinct) - 1)])


def overlap(training: Iterable[Problem], held_out: Sequence[Problem]) -> list[Problem]:
    seen = set(map(fingerprint, held_out)).intersection(map(fingerprint, training))
    return [problem for problem in held_out if fingerprint(problem) in seen]
