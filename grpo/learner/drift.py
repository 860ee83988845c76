"""How far a policy is from a reference, on samples that it does not train on."""

from collections.abc import Iterable

import torch

from grpo.learner.packing import Pack
from grpo.learner.policy import Policy


@torch.no_grad()
def measure_drift(policy: Policy, reference: Policy, packs: Iterable[Pack]) -> dict[str, float]:
    """The KL is exact at each prefix. Over the policy's own samples, its sum is unbiased for a sequence's KL."""
    kl = entropy = 0.0
    tokens = samples = 0
    for pack in packs:
        scores, _, _ = policy.compare(reference, pack, max(pack.lengths))
        kl += float(scores.exact_kl.double().sum())
        entropy += float(scores.entropy.double().sum())
        tokens, samples = tokens + sum(pack.lengths), samples + len(pack.members)
    return {"kl/per_token": kl / tokens, "kl/per_sequence": kl / samples, "entropy": entropy / tokens}
