"""The reference: its log-probs for a KL term in the loss, its penalties for one in the reward, and its metrics."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from grpo.cluster.timeline import span
from grpo.config.algorithm import AlgorithmSettings
from grpo.config.plugins import Plugin
from grpo.learner.batch import Batch, Table
from grpo.learner.frozen import Frozen, Scores
from grpo.learner.metrics import add_kl_estimates
from grpo.learner.models import Models
from grpo.learner.packing import MicroBatch
from grpo.learner.weights import blend
from grpo.objective.advantages import advantages, deviation, divide
from grpo.objective.kl import kl_in_reward
from grpo.objective.loss import PolicyOutputs, Targets


class Reference(Frozen):
    name = "reference"

    def __init__(self, models: Models) -> None:
        super().__init__(models.starting_reference())
        self.models, self.settings, self.kl = models, models.spec.algorithm, models.spec.algorithm.kl
        self.adds_gradient, self.has_moved = self.kl.term != "none", False

    def under(self, settings: AlgorithmSettings) -> Self:
        """The same model, for another objective."""
        other = copy.copy(self)
        other.settings, other.kl, other.adds_gradient = settings, settings.kl, settings.kl.term != "none"
        return other

    @torch.no_grad()
    def score_ahead(self, batch: Batch, micro_batches: Sequence[MicroBatch], prefix: Tensor) -> None:
        """Makes its passes before the policy's are planned. Every rank gets all the log-probs."""
        if self.models.equals_policy(self.policy):
            return
        self.scored = Table(batch.lengths.tolist(), batch.device)
        with span(self.name), self.policy.sharing(prefix):
            for micro_batch in micro_batches:
                pack = micro_batch.pack(batch.trajectories)
                logprobs = self.policy.forward(pack, batch.width).logprobs
                self.scored.write(pack.members if micro_batch.own else [], logprobs)
        self.models.ranks.sum(self.scored.values)

    def begin(self, batch: Batch) -> None:
        """A baseline needs the penalties of all ranks' samples."""
        settings, own, none = self.settings, batch.own_lengths, [0] * len(batch.own_lengths)
        penalties = batch.lengths.tolist() if settings.kl_before_baseline else own if self.kl.in_reward else none
        self._logprobs = Table(own if self.kl.as_loss or isinstance(settings.surrogate, Plugin) else none, batch.device)
        self._penalties = Table([min(n, 1) for n in penalties] if self.kl.by_sequence else penalties, batch.device)
        self._penalised: dict[int, Tensor] = {}  # the latest groups' [K, T] advantages, with the KL in their baseline
        self._batch_deviation: Tensor | None = None
        self.batch, self.equals_old = batch, self.models.equals_policy(self.policy)

    def is_compared(self, is_first_pass: bool) -> bool:
        return self.kl.is_exact or (is_first_pass and self.kl.needs_full_vocabulary)

    def record(self, members: list[int], old: PolicyOutputs, scores: Scores, sampled: Tensor) -> None:
        means, tokens = self.batch.means, (old.logprobs, scores.logprobs)
        add_kl_estimates(means, *tokens, sampled, self.batch.counts[members or [0]])
        if scores.forward_kl is not None:
            means.add({"kl/exact_reverse": old.exact_kl, "kl/exact_forward": scores.forward_kl}, sampled)
        if members:
            self._logprobs.write(members, scores.logprobs)
            self._penalties.write(members, kl_in_reward(self.kl, *tokens, old.exact_kl, self.batch.loss_mask(members)))

    def needs_other_samples(self, members: Sequence[int]) -> bool:
        batch = self.batch
        groups = batch.groups if self.settings.scale == "batch" else {m // batch.group_size for m in members}
        return self.settings.kl_before_baseline and len(members) < len(groups) * batch.group_size

    def exchange(self) -> None:
        """Gives every rank the penalties so far. It works once, while the other ranks' rows are still zero."""
        if self.settings.kl_before_baseline and self.batch.recorded:
            self.models.ranks.sum(self._penalties.values)

    def adjust(self, members: list[int], beta: float, targets: Targets) -> Targets:
        batch, size = self.batch, self.batch.group_size
        if self.settings.kl_before_baseline:  # the penalty is part of the reward, so the advantages are made again
            known, groups = self._penalised, {member // size for member in members}
            self._penalised = {g: known[g] if g in known else self._penalise_group(g, beta) for g in groups}
            by_token = torch.stack([self._penalised[member // size][member % size] for member in members])
        else:  # it is zero, or it is subtracted after the baseline and the scaling
            by_token = torch.where(targets.mask, batch.advantages[members, None] - self._read(members, beta), 0)
        return replace(targets, reference=self._logprobs.read(members, batch.width), advantages=by_token.float())

    def end_step(self, step: int) -> None:
        del self.batch, self._logprobs, self._penalties, self._penalised
        self.scored = None
        if (every := self.settings.reference.refresh_every) and step % every == 0:
            blend(self.policy.model, self.models.policy.model, self.settings.reference.mix)
            self.has_moved = True

    def _penalise_group(self, group: int, beta: float) -> Tensor:
        settings, batch, members = self.settings, self.batch, self.batch.members_of(group)
        inputs = batch.rewards[members], self._read(members, beta), batch.loss_mask(members)
        rewards, penalties, mask = (each[None] for each in inputs)
        greedy = batch.greedy_rewards[group, None]
        if settings.scale != "batch":
            return advantages(settings, rewards, penalties, mask, greedy=greedy)[0]
        # `advantages` would need the whole batch at once, padded and in float64, to find the same divisor.
        if self._batch_deviation is None:
            valid = (batch.loss_tokens > 0)[None, :, None]
            returns = (batch.rewards[:, None] - (beta * block).double() for block in self._penalties.column_blocks())
            self._batch_deviation = torch.stack([deviation(block[None], valid).max() for block in returns]).max()
        unscaled = settings.model_copy(update={"scale": "none"})
        return divide(advantages(unscaled, rewards, penalties.double(), mask, greedy=greedy)[0], self._batch_deviation)

    def _read(self, members: Sequence[int], beta: float) -> Tensor:
        """The penalties. A whole sequence's is stored once, and holds at every position."""
        rows = self._penalties.read(members, 1 if self.kl.by_sequence else self.batch.width)
        return beta * rows.expand(-1, self.batch.width)
