"""The supervised loss: the mean negative log-likelihood of the tokens that the policy would have sampled."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from grpo.cluster.timeline import span
from grpo.learner.packing import MicroBatch
from grpo.learner.policy import Policy
from grpo.learner.ranks import Ranks
from grpo.types import Trajectory


class Imitation(NamedTuple):
    """Each is over all ranks."""

    loss: float
    tokens: int  # those in the loss
    packed_tokens: int


def imitate(
    policy: Policy,
    examples: Sequence[Trajectory],
    micro_batches: Sequence[MicroBatch],
    prefix: Tensor,
    weight: float,
    ranks: Ranks,
) -> Imitation:
    """Adds the gradient of `weight` times the loss. The sampling temperature plays no part in it.

    Every micro-batch is divided by the tokens of all, so that any split gives the same gradient.
    """
    policy, tokens = replace(policy, temperature=1.0), sum(example.length for example in examples)
    loss, packed = 0.0, list[int]()
    with policy.sharing(prefix):
        for micro_batch in micro_batches:
            pack = micro_batch.pack(examples)
            with span("forward"):
                share = -policy.forward(pack, max(pack.lengths)).logprobs.sum() / tokens * (not micro_batch.is_idle)
            with span("backward"):
                (weight * ranks.size * share).backward()  # FSDP averages over the ranks, and the loss is a sum
            loss += share.item()
            packed += [] if micro_batch.is_idle else [len(pack.token_ids)]
        repeated = len(prefix) * len(packed[1:]) if policy.prefix else 0
    loss, packed_tokens = ranks.totals([loss, sum(packed) - repeated])
    return Imitation(loss, tokens, int(packed_tokens))
