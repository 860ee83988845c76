"""The gradients of several objectives on one batch, without an update. Each is kept only as a sketch.

An objective reaches the weights only through the log-probs and the exact KL of each token. So its loss is first
differentiated with respect to those, which is cheap, and objectives that agree there share one backward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from grpo.cluster.host import note_progress
from grpo.config.algorithm import AlgorithmSettings
from grpo.learner.batch import Batch
from grpo.learner.compat import allow_repeated_backward
from grpo.learner.frozen import Scores
from grpo.learner.packing import MicroBatch, Pack
from grpo.learner.ranks import local_shard
from grpo.learner.reference import Reference
from grpo.learner.sketch import SIZE, CountSketch
from grpo.objective.loss import PolicyOutputs, policy_loss
from grpo.types import TrainingGroup

SAME = 1e-5  # the relative distance within which two derivatives differ only by rounding


@dataclass(frozen=True)
class Probe:
    """An objective, with the β of its settings. Without [G, K] `advantages`, every sample has a reward of 0."""

    settings: AlgorithmSettings
    advantages: Tensor | None = None
    less: "Probe | None" = None  # another, whose loss is subtracted


@dataclass(frozen=True)
class Sketches:
    of_probes: Tensor  # [probes, SIZE]
    of_forward_kl: Tensor  # [SIZE] of the exact KL(π_ref ‖ π) at each prefix, weighted as the first probe's losses are
    metrics: dict[str, float]  # the first probe's, as a step would log them


class _Objective:
    """What a step would keep of the batch under one probe's settings."""

    def __init__(
        self, probe: Probe, groups: Sequence[TrainingGroup], micro_batches: Sequence[MicroBatch], reference: Reference
    ) -> None:
        self.settings, advantages = probe.settings, probe.advantages
        if advantages is None:  # An unscored sample counts too. Leaving it out would choose samples by their outcome.
            groups = [replace(group, rewards=(0.0,) * len(group.rewards)) for group in groups]
            advantages = torch.tensor([group.rewards for group in groups], dtype=torch.float64)
        self.batch = Batch(self.settings, groups, advantages, reference.models.ranks.device)
        self.batch.allocate(micro_batches)
        members = [member for micro_batch in micro_batches for member in micro_batch.members]
        self.weights = self.batch.sample_weights(members, reference.models.spec.max_new_tokens)
        self.reference = reference.under(self.settings)
        self.reference.begin(self.batch)
        self.less = probe.less and _Objective(probe.less, groups, micro_batches, reference)

    @property
    def parts(self) -> list["_Objective"]:
        return [self, *(self.less.parts if self.less else ())]

    def record(self, micro_batch: MicroBatch, pack: Pack, old: PolicyOutputs, scores: Scores) -> None:
        if not self.batch.has_old(micro_batch):
            sampled = self.batch.record_old(micro_batch, pack, old)
            self.reference.record(pack.members if micro_batch.own else [], old, scores, sampled)

    def loss(self, members: list[int], outputs: PolicyOutputs) -> Tensor:
        beta = self.settings.kl.beta
        targets = self.reference.adjust(members, beta, self.batch.targets(members, self.weights))
        value = policy_loss(self.settings, beta, outputs, targets).value
        return value - self.less.loss(members, outputs) if self.less else value

    def derivatives(self, members: list[int], outputs: PolicyOutputs) -> Tensor:
        """[2, S, T]: of the loss, with respect to the log-probs and to the exact KL."""
        inputs = torch.stack([outputs.logprobs, outputs.exact_kl]).detach().requires_grad_()
        loss = self.loss(members, PolicyOutputs(inputs[0], outputs.entropy.detach(), inputs[1]))
        return torch.autograd.grad(loss, inputs)[0]


class Prober:
    """For one batch. Every rank makes the same passes, as in a step.

    A prefix that all trees share gets no pass of its own, as its backward pass would be repeated for each tree anyway.
    """

    def __init__(
        self,
        reference: Reference,
        groups: Sequence[TrainingGroup],
        micro_batches: Sequence[MicroBatch],
        probes: Sequence[Probe],
        seed: int,
    ) -> None:
        allow_repeated_backward()
        self.policy, self.reference, self.ranks = reference.models.policy, reference.policy, reference.models.ranks
        self.micro_batches = micro_batches
        self.objectives = [_Objective(probe, groups, micro_batches, reference) for probe in probes]
        self.parts, self.batch = [part for each in self.objectives for part in each.parts], self.objectives[0].batch
        self.sketch = CountSketch(seed + self.ranks.rank, self.ranks.device)  # of this rank's shards

    def run(self) -> Sketches:
        for micro_batch in self.micro_batches:  # a baseline may need the penalties of other trees
            trees = micro_batch.members_by_rank
            if any(part.reference.needs_other_samples(tree) for part in self.parts for tree in trees):
                with torch.no_grad():
                    self._compare(micro_batch, micro_batch.pack(self.batch.trajectories))
        for part in self.parts:
            part.reference.exchange()
        total = torch.zeros(len(self.objectives) + 1, SIZE, device=self.ranks.device)
        for micro_batch in self.micro_batches:
            total += self._sketches(micro_batch, micro_batch.pack(self.batch.trajectories))
        total = self.ranks.sum(total).cpu()
        return Sketches(total[:-1], total[-1], self.batch.means.over(self.ranks))

    def _compare(self, micro_batch: MicroBatch, pack: Pack) -> tuple[PolicyOutputs, Tensor]:
        outputs, logprobs, forward_kl = self.policy.compare(
            self.reference, pack, self.batch.width, forward_gradient=True
        )
        with torch.no_grad():
            for part in self.parts:
                part.record(micro_batch, pack, outputs, Scores(logprobs, forward_kl))
        return outputs, forward_kl

    def _sketches(self, micro_batch: MicroBatch, pack: Pack) -> Tensor:
        """One row for each probe, and then one for the forward KL."""
        outputs, forward_kl = self._compare(micro_batch, pack)
        derivatives = forward_kl.new_zeros(len(self.objectives), 2, *forward_kl.shape)
        weights = torch.zeros_like(forward_kl)
        if not micro_batch.is_idle:
            derivatives = torch.stack([each.derivatives(pack.members, outputs) for each in self.objectives])
            weights += self.batch.loss_mask(pack.members) * self.objectives[0].weights[pack.members, None]
        of_forward_kl = self._backward(forward_kl, weights)
        of_probes = self._backward_each(outputs.exact_kl, derivatives[:, 1])
        # The other passes are quicker through a head that does not make the reference's logits again.
        del outputs, forward_kl
        of_probes += self._backward_each(self.policy.forward(pack, self.batch.width).logprobs, derivatives[:, 0])
        return torch.cat([of_probes, of_forward_kl[None]])

    def _backward_each(self, outputs: Tensor, derivatives: Tensor) -> Tensor:
        """[probes, S, T] to [probes, SIZE]. One that is a multiple of an earlier one on all ranks needs no pass."""
        rows = derivatives.flatten(1).double()
        products = self.ranks.sum(rows @ rows.T).cpu()
        squares, found, distinct = products.diagonal(), derivatives.new_zeros(len(rows), SIZE), list[int]()
        for row in squares.nonzero().flatten().tolist():
            is_parallel = products[row].square() >= (1 - SAME**2) * squares[row] * squares
            if (first := next((other for other in distinct if is_parallel[other]), None)) is None:
                distinct.append(row)
                found[row] = self._backward(outputs, derivatives[row])
            else:
                found[row] = found[first] * float(products[row, first] / squares[first])
        return found

    def _backward(self, outputs: Tensor, derivatives: Tensor) -> Tensor:
        note_progress()
        # The pass before has freed the head, which FSDP never sees run.
        if isinstance(self.policy.backbone, FSDPModule):
            self.policy.backbone.unshard()
        outputs.backward(derivatives * self.ranks.size, retain_graph=True)  # FSDP averages over the ranks
        self.policy.backbone.reshard()
        gradients = (parameter.grad for parameter in self.policy.model.parameters())
        sketch = self.sketch(None if gradient is None else local_shard(gradient) for gradient in gradients)
        self.policy.model.zero_grad()
        return sketch
