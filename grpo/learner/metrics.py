"""The learner's metrics. docs/runs.md explains each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from grpo.learner.packing import MicroBatch
from grpo.learner.policy import Policy
from grpo.learner.ranks import Ranks
from grpo.learner.supervised import Imitation
from grpo.objective.kl import k1, k2, k3, sequence_sum
from grpo.objective.loss import Loss, PolicyOutputs, Targets
from grpo.types import Trajectory


@dataclass
class Update:
    """One minibatch's metrics, added up over its micro-batches."""

    tokens: int
    loss: float = 0.0
    clipped_below: float = 0.0
    clipped_above: float = 0.0
    old_kl: float = 0.0
    grad_norm: float = 0.0
    over_kl_limit: bool = False
    supervised_loss: float | None = None

    def add(self, loss: Loss, outputs: PolicyOutputs, targets: Targets, counts: Tensor) -> None:
        def share(values: Tensor) -> float:
            return float((counts[:, None] * values)[targets.mask].sum()) / max(self.tokens, 1)

        self.loss += loss.value.item()
        self.clipped_below += share(loss.clipped_below)
        self.clipped_above += share(loss.clipped_above)
        self.old_kl += share(k3(targets.old, outputs.logprobs.detach()))

    def add_other_ranks(self, ranks: Ranks) -> None:
        sums = [self.loss, self.clipped_below, self.clipped_above, self.old_kl]
        self.loss, self.clipped_below, self.clipped_above, self.old_kl = ranks.totals(sums)

    def add_imitation(self, imitation: Imitation, weight: float) -> None:
        """It comes after the other ranks' part, which it already holds."""
        self.supervised_loss, self.tokens = imitation.loss, self.tokens + imitation.tokens
        self.loss += weight * imitation.loss

    @property
    def applied(self) -> bool:
        # Without tokens, Adam's momentum would move the weights on no evidence.
        return self.tokens > 0 and self.finite and not self.over_kl_limit

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


def update_metrics(updates: Sequence[Update]) -> dict[str, float]:
    applied = [update for update in updates if update.applied]
    counted = applied or updates
    supervised = [update.supervised_loss for update in counted if update.supervised_loss is not None]
    return {
        "loss": fmean(update.loss for update in counted),
        **({"supervised/loss": fmean(supervised)} if supervised else {}),
        "grad_norm": fmean(update.grad_norm for update in counted),
        "updates": len(applied),
        "skipped": int(not all(update.finite for update in updates)),
    }


def ratio_metrics(updates: Sequence[Update]) -> dict[str, float]:
    counted = [update for update in updates if update.applied] or updates
    below, above = fmean(u.clipped_below for u in counted), fmean(u.clipped_above for u in counted)
    return {
        "clip/fraction": below + above,
        "clip/low_fraction": below,
        "clip/high_fraction": above,
        "old_kl/mean": fmean(update.old_kl for update in counted),
        "old_kl/max": max(update.old_kl for update in updates),
    }


class Means:
    """Means over a batch, added up as its old log-probs are computed, so that no token's values are kept for them."""

    def __init__(self) -> None:
        self._sums = defaultdict[str, Tensor | int](int)
        self._counts = defaultdict[str, Tensor | int](int)

    def add(self, values: dict[str, Tensor], counted: Tensor, counts: Tensor | None = None) -> None:
        """`values` and the mask `counted` are [S, T]. Each sample counts once, or as often as the [S] `counts` say."""
        weights = counted.double() if counts is None else counted * counts[:, None]
        for name, value in values.items():
            self._sums[name] += torch.where(counted, weights * value, 0).sum()
            self._counts[name] += weights.sum()

    def over(self, ranks: Ranks) -> dict[str, float]:
        """A collective. A batch without tokens has means of zero."""
        sums, counts = (ranks.totals(list(map(float, each.values()))) for each in (self._sums, self._counts))
        return {name: total / max(count, 1) for name, total, count in zip(self._sums, sums, counts, strict=True)}


def add_kl_estimates(means: Means, old: Tensor, reference: Tensor, sampled: Tensor, counts: Tensor) -> None:
    sequences = [sequence_sum(logprobs.double(), sampled) for logprobs in (old, reference)]
    for name, estimator in (("k1", k1), ("k2", k2), ("k3", k3)):
        means.add({"kl/mean" if estimator is k3 else f"kl/{name}": estimator(old, reference)}, sampled, counts)
        means.add({f"kl/sequence_{name}": estimator(*sequences)}, sampled[:, :1], counts)


@torch.no_grad()
def measure_drift(
    policy: Policy,
    reference: Policy | None,
    trajectories: Sequence[Trajectory],
    micro_batches: Iterable[MicroBatch],
    ranks: Ranks,
) -> dict[str, float]:
    """The KL is exact at each prefix. Over the policy's own samples, its sum is unbiased for a sequence's KL.

    Without a reference, the policy is its own.
    """
    kl = entropy = tokens = samples = 0.0
    for micro_batch in micro_batches:
        pack = micro_batch.pack(trajectories)
        pack_kl, pack_entropy = policy.divergence(reference, pack)
        if not micro_batch.is_idle:
            kl, entropy = kl + float(pack_kl), entropy + float(pack_entropy)
            tokens, samples = tokens + sum(pack.lengths), samples + len(pack.members)
    kl, entropy, tokens, samples = ranks.totals([kl, entropy, tokens, samples])
    tokens, samples = max(tokens, 1), max(samples, 1)  # every episode may have been lost before its first turn
    return {"kl/per_token": kl / tokens, "kl/per_sequence": kl / samples, "entropy": entropy / tokens}
