"""From advantages to token losses, with a clip or penalty that keeps the policy near the old policy.

All tensors are [S, T], and ρ = π / π_old.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.config.algorithm import AlgorithmSettings
from grpo.objective.kl import k3, ratio, sequence_sum


@dataclass(frozen=True)
class Surrogate:
    losses: Tensor
    below: Tensor  # where the lower bound took effect
    above: Tensor  # where an upper bound did


def surrogate(settings: AlgorithmSettings, policy: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> Surrogate:
    """While π = π_old, all four surrogates have the gradient of −A·log π."""
    clip, penalty = settings.clip, settings.old_kl.penalty
    low, high = (1 - clip.low, 1 + clip.high) if penalty is None else (0.0, torch.inf)
    if settings.surrogate == "reinforce":
        result = Surrogate(-advantages * policy, torch.zeros_like(mask), torch.zeros_like(mask))
    elif settings.surrogate == "clipped-weight":
        result = clipped_weight(policy, old, advantages, low, high)
    else:
        rho = sequence_ratio(policy, old, mask) if settings.surrogate == "sequence-ratio" else ratio(policy - old)
        result = clipped_ratio(rho, advantages, low, high, clip.dual or torch.inf)
    if penalty:  # The samples come from the old policy, so k3 estimates KL(π_old ‖ π), and its gradient too.
        return Surrogate(result.losses + penalty * k3(old, policy), result.below, result.above)
    return result


def clipped_ratio(rho: Tensor, advantages: Tensor, low: float, high: float, dual: float) -> Surrogate:
    """−min(ρ·A, clip(ρ)·A), as in PPO. Where A < 0, ρ is also held below `dual`."""
    is_negative = advantages < 0
    bounded = torch.where(is_negative, rho.clamp(low, dual), rho.clamp(max=high))
    has_advantage = advantages != 0
    return Surrogate(-bounded * advantages, has_advantage & (bounded > rho), has_advantage & (bounded < rho))


def sequence_ratio(policy: Tensor, old: Tensor, mask: Tensor) -> Tensor:
    """GSPO's ratio: the geometric mean of a sample's ρ.

    Every token gets that value, but the gradient flows through its own log-prob. With one advantage for a sample
    this is GSPO exactly, and it stays meaningful where advantages differ by token.
    """
    mean = sequence_sum(policy - old, mask) / mask.sum(-1, keepdim=True).clamp(min=1)
    return ratio(mean.detach() + (policy - policy.detach()))


def clipped_weight(policy: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Surrogate:
    """−clip(ρ)·A·log π with the weight held constant, as in CISPO. No token loses its gradient."""
    rho = ratio(policy - old).detach()
    has_advantage = advantages != 0
    return Surrogate(
        -rho.clamp(low, high) * advantages * policy, has_advantage & (rho < low), has_advantage & (rho > high)
    )
