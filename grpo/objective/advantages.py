"""From a group's rewards to its advantages."""

from typing import Literal, assert_type

import torch
from torch import Tensor

from grpo.config.algorithm import AlgorithmSettings, Baseline, OverlongSettings

# Keeps a deviation that is only rounding residue from being scaled up to a full-sized advantage.
DEVIATION_FLOOR = 1e-6


def centre(values: Tensor, valid: Tensor, baseline: Baseline) -> Tensor:
    """Subtracts the baseline over K from [G, K, T] values. `valid` is [G, K, 1]. A lone sample gets zero."""
    count = valid.sum(1, keepdim=True).to(values.dtype)
    # Subtracting one of the values first makes equal values exactly zero. Their mean could be off in the last bit.
    origin = values.take_along_dim(valid.int().argmax(1, keepdim=True), dim=1)
    shifted = torch.where(valid, values - origin, 0)
    centred = torch.where(valid, shifted - shifted.sum(1, keepdim=True) / count.clamp(min=1), 0)
    if baseline == "leave-one-out":  # r − mean(the others) = k / (k − 1) · (r − mean(all))
        return centred * count / (count - 1).clamp(min=1)
    assert_type(baseline, Literal["group-mean"])  # so that mypy objects to a new baseline that has no formula
    return centred


def deviation(values: Tensor, valid: Tensor) -> Tensor:
    """[G, K, T] to [G, 1, T]: the standard deviation of each group's valid values, with Bessel's correction."""
    squares = centre(values, valid, "group-mean").square().sum(1, keepdim=True)
    return (squares / (valid.sum(1, keepdim=True) - 1).clamp(min=1)).sqrt()


def advantages(settings: AlgorithmSettings, rewards: Tensor, penalties: Tensor, mask: Tensor) -> Tensor:
    """[G, K] rewards and [G, K, T] penalties (β times `kl_in_reward`) to [G, K, T] advantages.

    A sample with no token is left out. For `scale: batch`, the G groups must be the whole batch.
    """
    valid = mask.any(-1, keepdim=True)
    before = settings.kl.before_baseline
    returns = rewards.double()[..., None] - (penalties.double() if before else 0)
    # Each position's baseline counts every sample, those that have ended too. Counting only those
    # still going would weigh the positions by the samples' lengths.
    result = centre(returns, valid, settings.baseline)
    if settings.scale != "none":
        peers = (returns, valid) if settings.scale == "group" else (x.flatten(0, 1)[None] for x in (returns, valid))
        # With a return for each token, divide by the largest deviation of any position. The totals' can be near zero.
        result = result / (deviation(*peers).amax(-1, keepdim=True) + DEVIATION_FLOOR)
    return torch.where(mask, result if before else result - penalties, 0).to(penalties.dtype)


def overlong_penalty(settings: OverlongSettings, length: int, max_new_tokens: int) -> float:
    """Zero until the last `fraction` of the token limit, then rising evenly to `penalty` at the limit."""
    return settings.penalty * max(0.0, 1 - (max_new_tokens - length) / (settings.fraction * max_new_tokens))
