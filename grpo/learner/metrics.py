"""The learner's metrics. docs/metrics.md explains each."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from grpo.learner.batch import Batch
from grpo.learner.packing import MicroBatch
from grpo.learner.policy import Policy
from grpo.learner.ranks import Ranks
from grpo.objective.kl import k1, k2, k3, sequence_sum
from grpo.objective.loss import Loss, PolicyOutputs, Targets, mismatch_weights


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

    def add(self, loss: Loss, outputs: PolicyOutputs, targets: Targets) -> None:
        tokens = max(self.tokens, 1)
        self.loss += loss.value.item()
        self.clipped_below += int(loss.clipped_below.sum()) / tokens
        self.clipped_above += int(loss.clipped_above.sum()) / tokens
        self.old_kl += float(k3(targets.old, outputs.logprobs.detach())[targets.mask].sum()) / tokens

    def add_other_ranks(self, ranks: Ranks) -> None:
        sums = [self.loss, self.clipped_below, self.clipped_above, self.old_kl]
        self.loss, self.clipped_below, self.clipped_above, self.old_kl = ranks.totals(sums)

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
    below, above = fmean(u.clipped_below for u in counted), fmean(u.clipped_above for u in counted)
    return {
        "loss": fmean(update.loss for update in counted),
        "grad_norm": fmean(update.grad_norm for update in counted),
        "updates": len(applied),
        "skipped": int(not all(update.finite for update in updates)),
        "clip/fraction": below + above,
        "clip/low_fraction": below,
        "clip/high_fraction": above,
        "old_kl/mean": fmean(update.old_kl for update in counted),
        "old_kl/max": max(update.old_kl for update in updates),
    }


def logprob_gap(batch: Batch) -> float:
    return _token_mean(batch, (batch.sampler - batch.old).abs())


def mean_kl(batch: Batch) -> float:
    return _token_mean(batch, k3(batch.old, batch.reference))


def _token_mean(batch: Batch, values: Tensor) -> float:
    return float(values[batch.sampled].double().mean())


def batch_metrics(batch: Batch) -> dict[str, float]:
    settings, token_mean = batch.settings, partial(_token_mean, batch)
    metrics = {
        "entropy": token_mean(batch.entropy),
        "sync/logprob_gap": logprob_gap(batch),
        "tokens/unpacked": sum(len(trajectory.inputs) for trajectory in batch.trajectories),
    }
    if settings.mismatch.correction != "none":
        weights, outside = mismatch_weights(settings.mismatch, batch.old, batch.sampler, batch.sampled)
        metrics |= {"mismatch/weight": token_mean(weights), "mismatch/bounded_fraction": token_mean(outside)}
    if settings.kl.needs_reference:
        tokens = batch.old, batch.reference
        sequences = [sequence_sum(logprobs.double(), batch.sampled) for logprobs in tokens]
        for estimator in (k1, k2, k3):
            metrics["kl/mean" if estimator is k3 else f"kl/{estimator.__name__}"] = token_mean(estimator(*tokens))
            metrics[f"kl/sequence_{estimator.__name__}"] = float(estimator(*sequences).mean())
    if settings.kl.needs_full_vocabulary:
        metrics |= {"kl/exact_reverse": token_mean(batch.exact_kl), "kl/exact_forward": token_mean(batch.forward_kl)}
    return metrics


@torch.no_grad()
def measure_drift(
    policy: Policy, reference: Policy, micro_batches: Iterable[MicroBatch], ranks: Ranks
) -> dict[str, float]:
    """The KL is exact at each prefix. Over the policy's own samples, its sum is unbiased for a sequence's KL."""
    kl = entropy = tokens = samples = 0.0
    for micro_batch in micro_batches:
        pack = micro_batch.pack
        outputs, _, _ = policy.compare(reference, pack, max(pack.lengths))
        if not micro_batch.is_idle:
            kl += float(outputs.exact_kl.double().sum())
            entropy += float(outputs.entropy.double().sum())
            tokens, samples = tokens + sum(pack.lengths), samples + len(pack.members)
    kl, entropy, tokens, samples = ranks.totals([kl, entropy, tokens, samples])
    return {"kl/per_token": kl / tokens, "kl/per_sequence": kl / samples, "entropy": entropy / tokens}
