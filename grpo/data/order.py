"""MERGED: Which prompts each step trains on.

Seeds that depend on what is drawn, never on where or when.
"""

import hashlib
import random
from collections.abc import Sequence
from fractions import Fraction
from typing import Generic, TypeVar


def derive_seed(*parts: object) -> int:
    """62 bits, so that a group's consecutive seeds neither meet another group's nor overflow 64."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2


T = TypeVar("T")


class PromptOrder(Generic[T]):
    """A weighted mix of sources, each read pass after pass. Each pass may be shuffled anew, and none is cut short."""

    def __init__(
        self, sources: Sequence[Sequence[T]], weights: Sequence[float | None], seed: int, shuffle: bool = True
    ) -> None:
        pooled = None in weights
        self.sources = [[item for source in sources for item in source]] if pooled else sources
        self.weights = [Fraction(1)] if pooled else [Fraction(str(weight)) for weight in weights]
        self.seed, self.shuffle = seed, shuffle
        self.positions = [0] * len(self.sources)  # all of the state
        self._orders: dict[int, tuple[int, list[int]]] = {}

    def take(self, count: int) -> list[T]:
        return [self._next() for _ in range(count)]

    def move_to(self, positions: Sequence[int]) -> None:
        """If the mix was changed on purpose, the total is shared out anew, or one source would catch up alone."""
        total, before = sum(positions), self.positions
        self.positions = [int(total * weight / sum(self.weights)) for weight in self.weights]
        if len(positions) == len(before) and all(
            abs(given - fair) <= len(positions) for given, fair in zip(positions, self.positions, strict=True)
        ):
            self.positions = list(positions)

    def _next(self) -> T:
        # The source that is furthest behind its share, so that every step has the mix, and not only their average.
        number = min(range(len(self.sources)), key=lambda i: (2 * self.positions[i] + 1) / self.weights[i])
        items = self.sources[number]
        epoch, offset = divmod(self.positions[number], len(items))
        self.positions[number] += 1
        if not self.shuffle:
            return items[offset]
        if self._orders.get(number, (-1,))[0] != epoch:
            seed = derive_seed(self.seed, "order", epoch, *[number] * (number > 0))
            self._orders[number] = (epoch, random.Random(seed).sample(range(len(items)), len(items)))
        return items[self._orders[number][1][offset]]
