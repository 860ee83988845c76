"""MERGED: The output head, its softmax and their backward pass, in tiles of the vocabulary that stay in a CPU's cache.

Float32 products on a CPU, through the faster of torch's two libraries.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def prefers_onednn() -> bool:
    """torch's default, MKL, is the faster on Intel's processors, and leaves AVX-512 unused on AMD's.

    The two round differently, so a timing must not choose: the same machine has to give the same run.
    """
    is_intel = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    return has_onednn() and not (is_intel and torch.backends.mkl.is_available())


def by_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias, without a gradient."""
    if left.dtype == torch.float32 and left.is_cpu and prefers_onednn():
        return by_onednn(left, right, bias)
    return nn.functional.linear(left, right, bias)


def weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """[N, out] and [N, in] to [out, in]."""
    return product(_transposed(gradient), inputs.T)


def _transposed(matrix: Tensor) -> Tensor:
    """oneDNN wants its left side contiguous. A channel shuffle is a transposition, and torch's only vectorised one."""
    if matrix.dtype != torch.float32 or not prefers_onednn():
        return matrix.T
    channels = matrix.contiguous().view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(channels, len(matrix)).view(-1, len(matrix))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, gradient.flatten(0, -2)
        return (
            product(gradient, weight.T) if needs[0] else None,
            weight_gradient(rows, inputs.flatten(0, -2)) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim < 2 or not inputs.numel():
            return super().forward(inputs)
        return _Product.apply(inputs, self.weight, self.bias)


def use_onednn(model: nn.Module) -> None:
    """Where it is the faster."""
    for module in model.modules():
        if type(module) is nn.Linear and prefers_onednn():
            module.__class__ = Linear


TILE_ELEMENTS = 2**20


def read_head(
    hidden: Tensor, weight: Tensor, rows: Tensor, choices: Tensor, scale: float, most_logits: int, in_place: bool
) -> tuple[Tensor, Tensor]:
    """Of softmax(scale × hidden @ weight.T), at [M] rows: the log-probs of the choices, and the entropies.

    The products are in `hidden`'s dtype and the rest in float32. Only the log-probs have a gradient.
    `in_place` adds to `weight.grad` directly, where autograd would make two new tensors of its size in each pass.
    """
    width = max(1, min(most_logits, TILE_ELEMENTS) // len(hidden))
    return _Head.apply(hidden, weight, rows, choices, in_place, scale, width - width % 64 or width)


def _tiles(hidden: Tensor, weight: Tensor, choices: Tensor, scale: float, width: int) -> Iterator[tuple[Tensor, ...]]:
    """Each tile's weights, its logits, which of the choices lie in it, and their columns."""
    tile_of = choices // width
    for number, part in enumerate(weight.split(width)):
        logits = product(hidden, part := part.to(hidden.dtype)).float()
        (here,) = torch.where(tile_of == number)
        yield part, logits if scale == 1 else logits.mul_(scale), here, choices[here] % width


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, choices: Tensor, *options: Any) -> Any:
        in_place, *how = options
        ctx.parameter = weight if in_place else None  # a saved tensor may come back as another object
        chosen, top = torch.empty(len(choices)), torch.full((len(hidden),), torch.finfo().min / 2)
        mass, moment = torch.zeros(2, len(hidden))  # Σ exp(z − top) and Σ exp(z − top)·(z − top), so far
        for _, logits, here, columns in _tiles(hidden, weight, choices, *how):
            chosen[here] = logits[rows[here], columns]
            drop = top - (top := torch.maximum(top, logits.amax(1)))
            terms = logits.sub_(top[:, None]).exp()
            moment = (moment + drop * mass) * drop.exp() + logits.mul_(terms).sum(1)
            mass = mass * drop.exp() + terms.sum(1)
        ctx.how, entropy = how, (mass.log() - moment / mass)[rows]
        ctx.save_for_backward(hidden, weight, rows, choices, top, mass)
        ctx.mark_non_differentiable(entropy)
        return chosen - top[rows] - mass.log()[rows], entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """A log-prob's gradient in the logits is its one-hot row less the probabilities."""
        (hidden, weight, rows, choices, top, mass), (scale, width) = ctx.saved_tensors, ctx.how
        gradient = gradient * scale
        by_row = torch.zeros_like(mass).index_add_(0, rows, gradient) / -mass
        of_hidden = torch.zeros(hidden.shape)
        of_weight = None if ctx.parameter is None else ctx.parameter.grad
        if of_weight is None and ctx.needs_input_grad[1]:
            of_weight = torch.zeros_like(weight)
        for number, (part, logits, here, columns) in enumerate(_tiles(hidden, weight, choices, scale, width)):
            of_logits = logits.sub_(top[:, None]).exp_().mul_(by_row[:, None])
            of_logits.view(-1).index_add_(0, rows[here] * len(part) + columns, gradient[here])
            of_hidden += product(of_logits := of_logits.to(hidden.dtype), part.T)
            if of_weight is not None:
                of_weight[number * width :][:width] += weight_gradient(of_logits, hidden)
        if ctx.parameter is not None:
            ctx.parameter.grad, of_weight = of_weight, None
        return of_hidden.to(hidden.dtype), of_weight, None, None, None, None, None
