"""A frozen model scores each batch, and adds its part to the objective. The reference and a teacher are such models."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from grpo.cluster.timeline import span
from grpo.learner.batch import Batch, Table
from grpo.learner.packing import Pack
from grpo.learner.policy import Policy
from grpo.objective.loss import PolicyOutputs, Targets


class Scores(NamedTuple):
    """Each is [members, width]."""

    logprobs: Tensor
    forward_kl: Tensor | None = None  # the exact KL(frozen ‖ π), if the whole vocabulary was compared


class Frozen:
    name: str
    adds_gradient = True  # also to a group whose advantages are all zero

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.equals_old = False  # whether it has the old policy's weights, and so needs no pass
        self.scored: Table | None = None  # its log-probs of the whole batch, if its passes came before the policy's

    def begin(self, batch: Batch) -> None:
        """Makes room for what it will record of the batch."""
        raise NotImplementedError

    def is_compared(self, is_first_pass: bool) -> bool:
        """Whether that pass of the policy needs its exact KL to this model. Only one model may say so."""
        raise NotImplementedError

    def record(self, members: list[int], old: PolicyOutputs, scores: Scores, sampled: Tensor) -> None:
        """Is given each micro-batch's first pass. An idle rank has no members, and nothing `sampled`."""
        raise NotImplementedError

    def adjust(self, members: list[int], beta: float, targets: Targets) -> Targets:
        """Puts its log-probs, or its penalty, into the inputs of these samples' loss."""
        raise NotImplementedError

    def loss(self, outputs: PolicyOutputs, targets: Targets) -> Tensor | float:
        """A term beside `policy_loss`."""
        return 0.0

    def needs_other_samples(self, members: Sequence[int]) -> bool:
        """Whether `adjust` needs the first pass of samples that are not among these."""
        return False

    def exchange(self) -> None:
        """A collective, after the passes that `needs_other_samples` has asked for."""

    def end_step(self, step: int) -> None:
        """Must let go of the batch, which would otherwise keep its place in Ray's object store."""
        raise NotImplementedError


def forward(
    policy: Policy, frozen: Sequence[Frozen], pack: Pack, width: int, is_first: bool, entropy_gradient: bool
) -> tuple[PolicyOutputs, dict[Frozen, Scores]]:
    """One pass of the policy. In a micro-batch's first, every frozen model scores it too."""
    scores, compared = {}, next((each for each in frozen if each.is_compared(is_first)), None)
    for each in frozen:
        if is_first and each.scored:
            scores[each] = Scores(each.scored.read(pack.members, width))
        elif is_first and each is not compared and not each.equals_old:
            with span(each.name), torch.no_grad():
                scores[each] = Scores(each.policy.forward(pack, width).logprobs)
    with span(f"forward and {compared.name}" if compared else "forward"):
        if compared:
            outputs, logprobs, forward_kl = policy.compare(compared.policy, pack, width, entropy_gradient)
            scores[compared] = Scores(logprobs, forward_kl)
        else:
            outputs = policy.forward(pack, width, entropy_gradient)
    return outputs, {each: scores.get(each, Scores(outputs.logprobs.detach())) for each in frozen if is_first}
