"""A count sketch (Charikar et al. 2002): a random linear map from a gradient of any size to a short vector.

Each element is added to a random bucket with a random sign. The inner product of two sketches is then unbiased for that
of the gradients x and y, with a variance of about (|x|²|y|² + ⟨x, y⟩²) / SIZE.
"""

import random
from collections.abc import Iterable

import torch
from torch import Tensor

SIZE = 2**14
PIECE = 2**20  # A table for the whole model would be larger than the model, so pieces of this size share one.


class CountSketch:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, generator = seed, torch.Generator().manual_seed(seed)
        self.buckets = torch.randint(SIZE, (PIECE,), generator=generator).to(device)
        self.signs = (2.0 * torch.randint(2, (PIECE,), generator=generator) - 1).to(device)

    def __call__(self, tensors: Iterable[Tensor | None]) -> Tensor:
        """Returns [SIZE]. The tensors must come in the same order each time. None stands for zeros."""
        total = self.signs.new_zeros(SIZE)
        for number, tensor in enumerate(tensors):
            # With a rotation and a sign of its own, a piece meets another's elements only by chance.
            draws = random.Random(f"{self.seed} {number}")
            for piece in () if tensor is None else tensor.to_dense().flatten().split(PIECE):
                size = len(piece)
                hashed = torch.zeros_like(total).scatter_add_(0, self.buckets[:size], piece * self.signs[:size])
                total.add_(hashed.roll(draws.randrange(SIZE)), alpha=draws.choice((-1, 1)))
        return total
