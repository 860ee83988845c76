"""From a group's rewards to its advantages.

Each baseline is written as a user's advantage would be: a function of a group's [K] rewards. It also takes leading
dimensions, and `scored`, which marks the samples that count.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from grpo.config.algorithm import AlgorithmSettings, Baseline, OverlongSettings
from grpo.objective.plugins import Part, call_on_groups

# Keeps a deviation that is only rounding residue from being scaled up to a full-sized advantage.
DEVIATION_FLOOR = 1e-6


def group_mean(rewards: Tensor, scored: Tensor) -> Tensor:
    """r − mean(all). A lone sample gets zero."""
    count = scored.sum(-1, keepdim=True).to(rewards.dtype)
    # Subtracting one of the rewards first makes equal rewards exactly zero. Their mean could be off in the last bit.
    origin = rewards.take_along_dim(scored.int().argmax(-1, keepdim=True), dim=-1)
    shifted = torch.where(scored, rewards - origin, 0)
    return torch.where(scored, shifted - shifted.sum(-1, keepdim=True) / count.clamp(min=1), 0)


def leave_one_out(rewards: Tensor, scored: Tensor) -> Tensor:
    """r − mean(the others), which is k / (k − 1) · (r − mean(all))."""
    count = scored.sum(-1, keepdim=True).to(rewards.dtype)
    return group_mean(rewards, scored) * count / (count - 1).clamp(min=1)


def greedy_baseline(rewards: Tensor, greedy: Tensor, scored: Tensor) -> Tensor:
    """r − the reward of the prompt's greedy sample, as in ReMax."""
    return torch.where(scored, rewards - greedy, 0)


def pass_at_k(rewards: Tensor, scored: Tensor, settings: AlgorithmSettings) -> Tensor:
    """The mean best reward of the k-subsets that hold a sample, minus that of all k-subsets (Chen et al. 2025).

    A subset's best is the lowest reward, plus each gap between two sorted rewards that one of its members is above.
    If q is the share of subsets that stay below gap j, then among those with a given member it is q·n / j for one of
    the j samples below the gap, and 0 for the others.
    """
    ordered, order, stays_below = _best_of_k(rewards, scored, settings.pass_k)
    count, places = scored.sum(-1, keepdim=True), torch.arange(rewards.shape[-1], device=rewards.device)
    missed = torch.where(places < count, ordered.diff(prepend=ordered[..., :1]) * stays_below[..., :-1], 0)
    missed_with = missed * count / places.clamp(min=1)
    by_place = missed.sum(-1, keepdim=True) - (missed_with.flip(-1).cumsum(-1).flip(-1) - missed_with)
    return torch.where(scored, by_place.gather(-1, order.argsort(-1)), 0)


def _best_of_k(rewards: Tensor, scored: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The scored rewards in ascending order, that order, and the share of k-subsets among the first j, for j = 0…K."""
    ordered, order = torch.where(scored, rewards, torch.inf).sort(dim=-1, stable=True)
    n = scored.sum(-1, keepdim=True).to(rewards.dtype)
    j = torch.arange(rewards.shape[-1] + 1).to(rewards)
    share = ((j + 1).lgamma() - (j - k + 1).lgamma() - (n + 1).lgamma() + (n - k + 1).lgamma()).exp()  # C(j,k) / C(n,k)
    return torch.where(j[:-1] < n, ordered, 0), order, torch.where(j >= n, 1, torch.where(j < k, 0, share))


BASELINES: dict[Baseline, Part] = {
    "group-mean": group_mean,
    "leave-one-out": leave_one_out,
    "greedy": greedy_baseline,
    "pass-at-k": pass_at_k,
}


def deviation(values: Tensor, valid: Tensor) -> Tensor:
    """[G, K, T] to [G, 1, T]: the standard deviation of each group's valid values, with Bessel's correction."""
    squares = group_mean(values.mT, valid.mT).mT.square().sum(1, keepdim=True)
    return (squares / (valid.sum(1, keepdim=True) - 1).clamp(min=1)).sqrt()


def divide(values: Tensor, scale: Tensor) -> Tensor:
    """Where the scale is zero, the values stay as they are: an advantage need not be zero on equal rewards."""
    return values / torch.where(scale == 0, 1, scale + DEVIATION_FLOOR)


def advantages(
    settings: AlgorithmSettings,
    rewards: Tensor,
    penalties: Tensor,
    mask: Tensor,
    lengths: Tensor | None = None,
    greedy: Tensor | None = None,
    parts: Sequence[tuple[Tensor, Tensor]] = (),
) -> Tensor:
    """[G, K] rewards and [G, K, T] penalties (β times `kl_in_reward`) to [G, K, T] advantages.

    A sample with no token is left out. For `scale: batch` and `whiten`, the G groups must be the whole batch. The
    samples' [G, K] `lengths` are by default those of the mask. `greedy` has the [G] rewards of the greedy samples.
    With `separate_rewards`, each of `parts` is one reward's [G] weights and [G, K] values. NaN is a missing reward.
    """
    valid, before = mask.any(-1, keepdim=True), settings.kl_before_baseline
    lengths = mask.sum(-1) if lengths is None else lengths
    returns = rewards.double()[..., None] - (penalties.double() if before else 0)
    if settings.separate_rewards and parts:
        result = torch.zeros_like(returns)
        for weights, values in parts:
            has_value = valid & ~values.isnan()[..., None]
            result += weights[:, None, None] * _relative(settings, values.nan_to_num()[..., None], has_value, lengths)
    else:
        result = _relative(settings, returns, valid, lengths, greedy)
    if settings.whiten:
        result = _whitened(result, valid)
    return torch.where(mask, result if before else result - penalties, 0).to(penalties.dtype)


def _relative(
    settings: AlgorithmSettings, returns: Tensor, valid: Tensor, lengths: Tensor, greedy: Tensor | None = None
) -> Tensor:
    """Applies the baseline and the scale to [G, K, T] returns.

    Each position's baseline counts every sample, those that have ended too. Counting only those still going would
    weigh the positions by the samples' lengths.
    """
    # A sequence's penalty is the same at every position, so a user's function is called only for the first.
    rewards, scored = (returns[..., :1] if settings.advantage and settings.kl.by_sequence else returns).mT, valid.mT
    offered = {"rewards": rewards, "lengths": lengths.double()[:, None], "scored": scored, "settings": settings}
    if settings.needs_greedy_sample:
        # Where the greedy sample has no reward, the others' mean stands in. Like it, that adds no bias.
        others = torch.where(scored.sum(-1, keepdim=True) > 1, rewards - leave_one_out(rewards, scored), 0)
        given = torch.full_like(others, torch.nan) if greedy is None else greedy[:, None, None]
        offered["greedy"] = torch.where(given.isnan(), others, given)
    result = call_on_groups(settings.advantage or BASELINES[settings.baseline], offered).mT
    if settings.scale == "none":
        return result
    # With a return for each token, divide by the largest scale of any position. The totals' can be near zero.
    return divide(result, _scale(settings, returns, valid).amax(-1, keepdim=True))


def _scale(settings: AlgorithmSettings, returns: Tensor, valid: Tensor) -> Tensor:
    if settings.scale == "mean":  # of the absolute values, so that a negative reward cannot turn the gradient round
        return torch.where(valid, returns.abs(), 0).sum(1, keepdim=True) / valid.sum(1, keepdim=True).clamp(min=1)
    if settings.scale == "pass-at-k":
        ordered, _, stays_below = _best_of_k(returns.mT, valid.mT, settings.pass_k)
        is_best = stays_below.diff()  # the share of subsets whose best is that sample
        # As in `group_mean`, this makes the scale exactly zero where all the subsets have the same best.
        ordered = ordered - ordered.gather(-1, is_best.argmax(-1, keepdim=True))
        spread = ordered - (is_best * ordered).sum(-1, keepdim=True)
        return (is_best * spread.square()).sum(-1, keepdim=True).sqrt().mT
    return deviation(returns, valid) if settings.scale == "group" else deviation(_as_one(returns), _as_one(valid))


def _whitened(values: Tensor, valid: Tensor) -> Tensor:
    mean, scale = (
        torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1),
        deviation(_as_one(values), _as_one(valid)),
    )
    # Most baselines leave a mean that is only rounding residue. Subtracting it would give every group a gradient.
    return divide(values - torch.where(mean.abs() > 1e-12 * scale, mean, 0), scale)


def _as_one(groups: Tensor) -> Tensor:
    return groups.flatten(0, 1)[None]


def overlong_penalty(settings: OverlongSettings, length: int, max_new_tokens: int) -> float:
    """Zero until the last `fraction` of the token limit, then rising evenly to `penalty` at the limit."""
    return settings.penalty * max(0.0, 1 - (max_new_tokens - length) / (settings.fraction * max_new_tokens))
