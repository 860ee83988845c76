"""Every private name of torch, transformers and peft that the learner uses.

A release of one of them may move these without notice. tests/learner/test_compat.py fails when that happens.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils


def onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes left @ right.T + bias with oneDNN, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


def attention_implementation(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation


def set_attention_implementation(model: Any, name: str) -> None:
    """The public setter would also switch the parts of a model that do not read text, and declines some models."""
    model.config.get_text_config()._attn_implementation = name


def is_recurrent(model: Any) -> bool:
    return getattr(model, "_is_stateful", False)


def has_remote_code(model: Any) -> bool:
    return model._auto_class is not None


@contextlib.contextmanager
def without_device_hooks() -> Iterator[None]:
    """Keeps `from_pretrained` from preparing a model to run across the devices of its `device_map`."""
    dispatch = modeling_utils.accelerate_dispatch
    modeling_utils.accelerate_dispatch = lambda *_, **__: None
    try:
        yield
    finally:
        modeling_utils.accelerate_dispatch = dispatch


def set_adapter_enabled(layer: Any, enabled: bool) -> None:
    """peft's public switch also freezes the adapter, and FSDP decides only once, in the first pass, what is trained."""
    layer._disable_adapters = not enabled


@contextlib.contextmanager
def shareable_memory() -> Iterator[None]:
    """Within the block, torch allocates no expandable segments, whatever the user has asked for.

    Another process can open those only through `pidfd_getfd`, which containers forbid, and several times more slowly.
    """
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))  # in torch's order
    if "expandable_segments" not in settings:
        yield
        return
    # torch resets any option that is left out, and takes the last value of one that is there twice.
    torch._C._accelerator_setAllocatorSettings(f"{settings.rstrip(', ')},expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def allow_compiled_variants(count: int) -> None:
    """By default torch compiles eight variants of a function, and runs any further one uncompiled."""
    torch._dynamo.config.recompile_limit = count


def allow_repeated_backward() -> None:
    """By default a compiled backward pass overwrites what the forward pass saved, and so refuses to run twice."""
    if torch._functorch.config.donated_buffer:
        torch._functorch.config.donated_buffer = False
        torch.compiler.reset()
