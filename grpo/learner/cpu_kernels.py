"""Linear layers that multiply with oneDNN, on the processors where it beats torch's default library."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from grpo.learner.compat import onednn_linear


def use_onednn(model: nn.Module) -> None:
    """Makes the model's linear layers use oneDNN, if it is the faster library on this processor."""
    for module in model.modules():
        if type(module) is nn.Linear and prefers_onednn():
            module.__class__ = Linear


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def prefers_onednn() -> bool:
    """torch's default, MKL, is the faster one, except on AMD's processors with AVX-512, which it leaves unused.

    The two libraries round differently. Choosing by a timing could therefore give two results on one machine.
    """
    is_intel = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    mkl_suits = is_intel or torch.backends.cpu.get_cpu_capability() != "AVX512"
    return has_onednn() and not (mkl_suits and torch.backends.mkl.is_available())


def _uses_onednn(matrix: Tensor) -> bool:
    return matrix.dtype == torch.float32 and matrix.is_cpu and prefers_onednn()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes left @ right.T + bias, without a gradient."""
    if _uses_onednn(left):
        return onednn_linear(left, right, bias)
    return nn.functional.linear(left, right, bias)


def weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """Takes the [N, out] gradient and the [N, in] inputs of a linear layer, and returns [out, in]."""
    return product(_transposed(gradient), inputs.T)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds left @ right to `total`, where it can without a tensor in between."""
    if left.dtype == total.dtype and not _uses_onednn(left):
        total.addmm_(left, right)
    else:
        total += product(left if left.is_contiguous() else _transposed(left.T), right.T)


def _transposed(matrix: Tensor) -> Tensor:
    """oneDNN wants its left side contiguous. A channel shuffle is torch's only vectorised transposition."""
    if not _uses_onednn(matrix):
        return matrix.T
    channels = matrix.contiguous().view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(channels, len(matrix)).view(-1, len(matrix))


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim < 2 or not inputs.numel():
            return super().forward(inputs)
        return _Product.apply(inputs, self.weight, self.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs, rows = ctx.needs_input_grad, gradient.flatten(0, -2)
        return (
            product(gradient, weight.T) if needs[0] else None,
            weight_gradient(rows, inputs.flatten(0, -2)) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )
