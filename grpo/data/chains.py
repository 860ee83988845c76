"""The built-in task `arithmetic-chains`: sums and differences that take several steps, with worked solutions."""

import random
from collections.abc import Iterator
from typing import Any

from grpo.config.data import CHAINS, ChainSettings
from grpo.data.order import derive_seed
from grpo.errors import InputError

SPLITS = ("test", "validation", *["train"] * 8)
PATIENCE = 1000  # draws in a row without a new problem, after which there is taken to be none left


def chain_rows(settings: ChainSettings, split: str) -> Iterator[dict[str, Any]]:
    """A problem's split follows from its numbers, so no settings, and no other order of them, can put it in two."""
    if split not in SPLITS:
        raise InputError(f"{CHAINS} has no split {split!r}. Choose train, validation or test.")
    generator, seen, misses = random.Random(split), set[str](), 0
    while len(seen) < settings.size and misses < PATIENCE:
        steps = settings.steps[(len(seen) + misses // 100) % len(settings.steps)]
        numbers = [generator.randint(1, settings.largest) for _ in range(steps + 1)]
        row = _problem(numbers, generator)
        if SPLITS[derive_seed(*sorted(numbers)) % len(SPLITS)] != split or row["prompt"] in seen:
            misses += 1
            continue
        seen.add(row["prompt"])
        misses = 0
        yield row


def _problem(numbers: list[int], generator: random.Random) -> dict[str, Any]:
    total, *rest = numbers
    question, lines = str(total), []
    for number in rest:
        sign = generator.choice("+-") if number <= total else "+"
        result = total + number if sign == "+" else total - number
        question += f" {sign} {number}"
        lines.append(f"{total} {sign} {number} = {result}")
        total = result
    return {"prompt": f"What is {question}?", "answer": str(total), "completion": "\n".join(lines), "steps": len(rest)}
