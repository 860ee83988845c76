"""The loss of one micro-batch: the surrogate, the KL term and the entropy bonus, weighted and added up."""

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.config.algorithm import Aggregation, AlgorithmSettings, MismatchSettings
from grpo.objective.kl import kl_in_loss, ratio, sequence_sum
from grpo.objective.surrogates import surrogate


@dataclass(frozen=True)
class PolicyOutputs:
    """What the policy that is being trained computes for each token. Each tensor is [S, T]."""

    logprobs: Tensor
    entropy: Tensor  # of the whole distribution that the token was drawn from
    exact_kl: Tensor  # from that distribution to the reference's; zero unless it is needed


@dataclass(frozen=True)
class Targets:
    """The inputs without a gradient. The first three are log-probs. `weights` is [S], and the others [S, T]."""

    sampler: Tensor
    old: Tensor
    reference: Tensor
    advantages: Tensor
    mask: Tensor
    weights: Tensor
    token_weights: Tensor | float = 1.0  # for random prefixes


@dataclass(frozen=True)
class Loss:
    value: Tensor  # this micro-batch's share of the update's loss
    clipped_below: Tensor  # [S, T]
    clipped_above: Tensor


def policy_loss(settings: AlgorithmSettings, beta: float, outputs: PolicyOutputs, targets: Targets) -> Loss:
    policy, old, mask = outputs.logprobs, targets.old, targets.mask
    more = {"sampler": targets.sampler, "entropy": outputs.entropy.detach()}
    more |= {"reference": targets.reference} if settings.kl.needs_reference else {}
    clipped = surrogate(settings, policy, old, targets.advantages, mask, **more)
    kl = kl_in_loss(settings.kl, policy, old, targets.reference, outputs.exact_kl, mask)
    losses = clipped.losses + beta * kl
    if settings.entropy_bonus:
        losses = losses - settings.entropy_bonus * outputs.entropy
    correction, _ = mismatch_weights(settings.mismatch, old, targets.sampler, mask)
    per_sample = torch.where(mask, targets.token_weights * correction * losses, 0).sum(-1)
    return Loss((per_sample * targets.weights.to(policy.dtype)).sum(), clipped.below & mask, clipped.above & mask)


def sample_weights(aggregation: Aggregation, mask: Tensor, max_new_tokens: int) -> Tensor:
    """[S, T] to [S]: what each of a sample's token losses is multiplied by.

    Give it the mask of the whole update. The loss is then a plain weighted sum, which is the same under any
    split into micro-batches. Masked tokens and samples are in no denominator. An episode is one sample, and
    `max_new_tokens` is the limit of one turn: any constant is unbiased, and this one does not change with the turns.
    """
    lengths = mask.sum(-1).double()
    valid = (lengths > 0).double()
    samples = valid.sum().clamp(min=1)
    if aggregation == "token-mean":
        return valid / lengths.sum().clamp(min=1)
    if aggregation == "sample-mean":
        return valid / (samples * lengths.clamp(min=1))
    return valid / (samples * max_new_tokens)


def mismatch_weights(settings: MismatchSettings, old: Tensor, sampler: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """[S, T] importance weights for the token losses, and where a bound took effect.

    They correct for the gap between the sampler, which drew the tokens, and the old policy, which the loss assumes.
    """
    if settings.correction == "none":
        return torch.ones_like(old), torch.zeros_like(mask)
    log_weights = sequence_sum(old - sampler, mask) if settings.level == "sequence" else old - sampler
    weights = ratio(log_weights).expand_as(old)
    bounded = weights.clamp(settings.min_weight, settings.max_weight)
    outside = bounded != weights
    return bounded if settings.correction == "truncate" else torch.where(outside, 0, weights), outside
