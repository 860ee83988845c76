"""Thinning: of the groups whose advantages are all zero, the learner trains on a random share.

A group that is kept with chance p counts 1 / p times, so the expected gradient stays the same. Equal chances would not
do: the gradient of k3 rests on a few rare tokens, and to multiply those is to multiply the noise.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.config.algorithm import KLSettings
from grpo.objective.kl import kl_in_loss, kl_in_reward

LEAST_CHANCE = 1 / 8  # which bounds the harm where a size is misjudged, as it can be for stale samples


def gradient_sizes(
    kl: KLSettings, beta: float, sampler: Tensor, reference: Tensor, advantages: Tensor, mask: Tensor
) -> Tensor:
    """[S, T] log-probs and [S] advantages to [S]: about how large each sample's gradient is, without a pass for it.

    It is the norm of the loss's gradient with respect to the sampled tokens' logits, were the policy the sampler.
    """
    policy, no_exact_kl = sampler.clone().requires_grad_(), torch.zeros_like(sampler)
    penalised = advantages[:, None] - beta * kl_in_reward(kl, sampler, reference, no_exact_kl, mask)
    losses = beta * kl_in_loss(kl, policy, sampler, reference, no_exact_kl, mask) - penalised * policy
    (derivatives,) = torch.autograd.grad(torch.where(mask, losses, 0).sum(), policy)
    return torch.where(mask, derivatives.double() * sampler.expm1(), 0).norm(dim=-1)


def chances(squares: NDArray[np.float64]) -> NDArray[np.float64]:
    """From the squared sizes of all of a batch's groups: each size over their root mean square τ.

    A group of size s < τ then adds s·(τ − s) ≤ τ² / 4 to the variance, so that grows by at most a quarter.
    """
    if not 0 < (mean := squares.mean()) < np.inf:
        return np.ones_like(squares)
    return np.sqrt(squares / mean).clip(LEAST_CHANCE, 1)


def draw_kept(chances: NDArray[np.float64], seed: Sequence[int]) -> NDArray[np.bool_]:
    """The draws are independent of each other, and so of earlier minibatches, and of the random prefixes."""
    return np.random.default_rng([*seed, 1]).random(len(chances)) < chances
