"""The worked examples of each step. They follow from its number, so a checkpoint needs no record of them."""

from collections.abc import Sequence

from grpo.data.order import PromptOrder, derive_seed
from grpo.types import Trajectory


class WorkedBatches:
    def __init__(self, examples: Sequence[Trajectory], size: int, seed: int, shuffle: bool, after: int = 0) -> None:
        """Step 1 gets the batch that comes `after` so many others, which are the warm-up's."""
        self.order = PromptOrder([examples], [None], derive_seed(seed, "worked"), shuffle)
        self.size, self.after = size, after

    def at(self, step: int) -> list[Trajectory]:
        self.order.move_to([(self.after + step - 1) * self.size])
        return self.order.take(self.size)
