"""Which tensors stay in float32 when a model is sent or saved in half precision, and how the others are rounded."""

import re
import zlib

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**22
# A router's choice of experts, and the decay of a recurrent layer, are too sensitive for half precision.
_SENSITIVE = re.compile(r"\.(gate|router|wg)\.(weight|bias)$|\.(e_score_correction_bias|expert_bias|A_log|dt_bias)$")


def needs_float32(name: str) -> bool:
    return bool(_SENSITIVE.search(name))


def for_export(tensor: Tensor, dtype: torch.dtype, name: str, to_nearest: bool = False) -> Tensor:
    if needs_float32(name) or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype) if to_nearest else round_unbiased(tensor, dtype, name)


def round_unbiased(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Rounds each number up or down at random, so that on average it keeps its value. An exact number is unchanged.

    Most models are published in bfloat16, and an update is often under a hundredth of the distance between two such
    numbers. Rounding to the nearest would give the starting weights back. The draws depend on the tensor's name alone,
    so the same weights always round alike.
    """
    if tensor.dtype == dtype:
        return tensor
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    result = tensor.to(dtype).contiguous()
    for exact, nearest in zip(*(t.reshape(-1).split(CHUNK_ELEMENTS) for t in (tensor, result)), strict=True):
        error = exact.float() - nearest
        other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign_(error))
        draws = torch.rand(len(exact), generator=generator, device=tensor.device)
        nearest.copy_(torch.where(draws < error / (other.float() - nearest), other, nearest))
    return result
