"""Llama's norm and gated MLP with hand-written backward passes, for float32 on a CPU.

They keep about a third less of a layer's activations than autograd does, which leaves room for longer passes. Many
model families copy these two modules. A module is replaced only if its `forward` is the very same code as Llama's.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from grpo.config.training import LearnerSettings
from grpo.learner.cpu_kernels import Linear, product, weight_gradient


def fuses(settings: LearnerSettings, device: str, dtype: str) -> bool:
    """Activation checkpointing keeps nothing anyway, and would repeat the last product of a fused MLP."""
    return device == "cpu" and dtype == "float32" and not settings.recomputes(device) and not settings.compile


def fuse_layers(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        if _computes_like(module, LlamaRMSNorm):
            module.forward = partial(_normalise, module)
        elif is_fusable_mlp(module):
            module.forward = partial(_gated_mlp, module)


def is_fusable_mlp(module: Any) -> bool:
    """Not with an adapter on the last projection, which needs that projection's input to be kept anyway."""
    if not _computes_like(module, LlamaMLP):
        return False
    has_plain_end = type(module.down_proj) in (nn.Linear, Linear) and module.down_proj.bias is None
    return has_plain_end and isinstance(module.act_fn, SiLUActivation | nn.SiLU)


def _computes_like(module: nn.Module, original: type[nn.Module]) -> bool:
    ours, theirs = getattr(module.forward, "__code__", None), original.forward.__code__
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts"))


def _normalise(norm: Any, states: Tensor) -> Tensor:
    return _Norm.apply(states, norm.weight, norm.variance_epsilon)


def _gated_mlp(mlp: Any, states: Tensor) -> Tensor:
    if states.ndim < 2 or not states.numel():  # as for an expert that no token chose
        return type(mlp).forward(mlp, states)
    return _GatedProduct.apply(mlp.gate_proj(states), mlp.up_proj(states), mlp.down_proj.weight)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """With n for the normalised states, their gradient is scale × (g·w − n × mean(g·w·n))."""
        states, weight, scale = ctx.saved_tensors
        normalised = states * scale
        products = gradient * normalised
        grad_weight = products.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        mean = (products @ weight)[..., None] / len(weight)
        return normalised.mul_(-mean).addcmul_(gradient, weight).mul_(scale), grad_weight, None


class _GatedProduct(torch.autograd.Function):
    """(silu(gate) × up) @ weight.T. The backward pass makes both factors on the left again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return product(silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        activation, grad_weight = silu(gate), None
        if ctx.needs_input_grad[2]:
            grad_weight = weight_gradient(gradient.flatten(0, -2), (activation * up).flatten(0, -2))
        grad_inner = product(gradient, weight.T)
        grad_up = activation.mul_(grad_inner)
        return torch.ops.aten.silu_backward(grad_inner.mul_(up), gate), grad_up, grad_weight
