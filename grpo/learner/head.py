"""The output head, its softmax and their backward pass, for one tile of the vocabulary at a time.

So the logits are never all in memory. On a CPU a tile is small enough to stay in the cache. On a GPU the gain is that
each tile of the weights is rounded, and given its gradient, only once in a pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo.learner.cpu_kernels import add_product, product
from rollout_workers.types import BANNED_LOGIT

CPU_TILE_ELEMENTS = 2**20


@dataclass(frozen=True)
class Head:
    """The logits are scale × hidden @ weight.T. The products are in `hidden`'s dtype, and the rest is in float32."""

    weight: Tensor
    scale: float
    max_logits: int  # in one tile
    float32_logits: bool = False  # their product is then in float32 too, though its factors are rounded
    banned: tuple[int, ...] = ()  # the tokens that are never sampled

    def width(self, hidden: Tensor) -> int:
        most = min(self.max_logits, CPU_TILE_ELEMENTS) if hidden.is_cpu else self.max_logits
        width = max(1, most // len(hidden))
        return width - width % 64 or width

    def tiles(self, hidden: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each tile's weights and its logits."""
        inputs = hidden.float() if self.float32_logits else hidden
        for number, tile in enumerate(self.weight.split(width := self.width(hidden))):
            tile = tile.to(hidden.dtype)
            logits = product(inputs, tile.to(inputs.dtype)).float()
            for token in (token for token in self.banned if token // width == number):
                logits[:, token % width] = BANNED_LOGIT
            yield tile, logits if self.scale == 1 else logits.mul_(self.scale)

    def choices_by_tile(self, hidden: Tensor, rows: Tensor, choices: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yields, for each tile, the indices of the choices that lie in it, their rows and their columns."""
        width = self.width(hidden)
        tiles, order = (choices // width).sort(stable=True)
        counts = tiles.bincount(minlength=len(self.weight[::width])).tolist()
        return zip(*(each.split(counts) for each in (order, rows[order], choices[order] % width)), strict=True)


class OnlineSoftmax:
    """Sums over a row's logits z, which arrive in tiles. `peak` is the largest so far."""

    def __init__(self, hidden: Tensor) -> None:
        self.peak = torch.full((len(hidden),), torch.finfo().min / 2, device=hidden.device)
        self.mass = torch.zeros_like(self.peak)  # Σ exp(z − peak)
        self.moment = torch.zeros_like(self.peak)  # Σ exp(z − peak)·(z − peak)

    def add(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Overwrites the logits. Returns their exp(z − peak), and the factor that brings earlier sums to this peak."""
        previous, self.peak = self.peak, torch.maximum(self.peak, logits.amax(1))
        shift = previous - self.peak
        terms, factor = logits.sub_(self.peak[:, None]).exp(), shift.exp()
        self.moment = (self.moment + shift * self.mass) * factor + logits.mul_(terms).sum(1)
        self.mass = self.mass * factor + terms.sum(1)
        return terms, factor

    def entropy(self) -> Tensor:
        return self.mass.log() - self.moment / self.mass


def tiled_logprobs(head: Head, hidden: Tensor, rows: Tensor, choices: Tensor, in_place: bool) -> tuple[Tensor, Tensor]:
    """Returns the log-probs of [M] choices, and the entropies, at [M] rows. Only the log-probs have a gradient.

    `in_place` adds to `weight.grad` directly, where autograd would make two new tensors of its size in each pass.
    """
    return _Logprobs.apply(hidden, head.weight, head, rows, choices, in_place)


@torch.no_grad()
def tiled_kl(head: Head, hidden: Tensor, other: Head, other_hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's exact KL(π ‖ other), which is the mean of z − z' less log(Z / Z'), and π's entropy."""
    ours, theirs = OnlineSoftmax(hidden), OnlineSoftmax(hidden)
    difference = torch.zeros_like(ours.mass)  # Σ exp(z − peak)·(z − z')
    for (_, logits), (_, other_logits) in zip(head.tiles(hidden), other.tiles(other_hidden), strict=True):
        differences = logits - other_logits
        terms, factor = ours.add(logits)
        difference = difference * factor + differences.mul_(terms).sum(1)
        theirs.add(other_logits)
    return difference / ours.mass - (ours.peak - theirs.peak) - (ours.mass / theirs.mass).log(), ours.entropy()


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, head: Head, rows: Tensor, choices: Tensor, in_place: bool
    ) -> tuple[Tensor, Tensor]:
        softmax, chosen = OnlineSoftmax(hidden), torch.empty(len(choices), device=hidden.device)
        ctx.head, ctx.in_place, ctx.places = head, in_place, list(head.choices_by_tile(hidden, rows, choices))
        for (_, logits), (here, their_rows, columns) in zip(head.tiles(hidden), ctx.places, strict=True):
            chosen[here] = logits[their_rows, columns]
            softmax.add(logits)
        entropy = softmax.entropy()[rows]
        ctx.save_for_backward(hidden, rows, softmax.peak, softmax.mass)
        ctx.mark_non_differentiable(entropy)
        return chosen - softmax.peak[rows] - softmax.mass.log()[rows], entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of a log-prob with respect to the logits is its one-hot row minus the probabilities."""
        (hidden, rows, peak, mass), head = ctx.saved_tensors, ctx.head
        gradient, width = gradient * head.scale, head.width(hidden)
        by_row = torch.zeros_like(mass).index_add_(0, rows, gradient) / -mass
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = head.weight.grad if ctx.in_place else None
        if grad_weight is None and ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(head.weight)
        for number, (tile, logits) in enumerate(head.tiles(hidden)):
            here, their_rows, columns = ctx.places[number]
            grad_logits = logits.sub_(peak[:, None]).exp_().mul_(by_row[:, None])
            grad_logits.view(-1).index_add_(0, their_rows * len(tile) + columns, gradient[here])
            grad_logits = grad_logits.to(hidden.dtype)
            add_product(grad_hidden, grad_logits, tile)
            if grad_weight is not None:
                add_product(grad_weight[number * width :][:width], grad_logits.T, hidden)
        if ctx.in_place:
            head.weight.grad, grad_weight = grad_weight, None
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None
