"""One step's samples on one rank, and what its forward passes have found out about them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.plugins import Plugin
from grpo.learner.metrics import OldPolicyMetrics
from grpo.learner.packing import MicroBatch, Pack
from grpo.learner.ranks import Ranks
from grpo.objective.advantages import advantages, deviation, divide
from grpo.objective.kl import kl_in_reward
from grpo.objective.loss import PolicyOutputs, Targets, sample_weights
from grpo.objective.random_prefix import draw_lengths, token_weights
from grpo.types import TrainingGroup, Trajectory

BLOCK_TOKENS = 2**17  # how many are padded at once for a statistic of the whole batch


class Table:
    """A number for each token of some samples, without padding. Rows that it has no room for read as zeros."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.starts = lengths, [0, *accumulate(lengths)]
        self.values = torch.zeros(self.starts[-1], device=device)

    def write(self, members: Sequence[int], rows: Tensor) -> None:
        for member, row in zip(members, rows, strict=True):
            self.values[self.starts[member] : self.starts[member + 1]] = row[: self.lengths[member]]

    def read(self, members: Sequence[int], width: int) -> Tensor:
        """Returns [members, width], with zeros after a sample's end."""
        rows = self.values.new_zeros(len(members), width)
        for member, row in zip(members, rows, strict=True):
            row[: self.lengths[member]] = self.values[self.starts[member] : self.starts[member + 1]]
        return rows

    def column_blocks(self) -> Iterable[Tensor]:
        """Yields all the rows, padded with zeros, a few columns at a time."""
        starts = torch.tensor(self.starts, device=self.values.device)[:, None]
        columns = torch.arange(max(self.lengths), device=starts.device)
        for block in columns.split(max(BLOCK_TOKENS // len(self.lengths), 1)):
            index = starts[:-1] + block
            yield torch.where(index < starts[1:], self.values[index.clamp(max=len(self.values) - 1)], 0)


class Batch:
    """Sample s is member s % K of group s // K. Only a micro-batch's rows are ever padded, to [members, width].

    The trajectories are views of Ray's object store, which the ranks on a machine share.
    """

    def __init__(
        self,
        settings: AlgorithmSettings,
        groups: Sequence[TrainingGroup],
        advantages: Tensor,
        device: torch.device,
        seed: Sequence[int] = (0,),
    ) -> None:
        self.settings, self.groups, self.group_size = settings, range(len(groups)), len(groups[0].trajectories)
        self.trajectories, self.device = [trajectory for group in groups for trajectory in group.trajectories], device
        lengths = [each.length for each in self.trajectories]
        self.whole_lengths = torch.tensor(lengths, device=device)
        if min_tokens := settings.random_prefix.min_tokens:  # every rank draws the same
            lengths = draw_lengths(lengths, min_tokens, seed)
            self.trajectories = list(map(Trajectory.cut, self.trajectories, lengths))
        rewards = [reward for group in groups for reward in group.rewards]
        self.rewards = torch.tensor([reward or 0.0 for reward in rewards], dtype=torch.float64, device=device)
        greedy = [torch.nan if group.greedy_reward is None else group.greedy_reward for group in groups]
        self.greedy_rewards = torch.tensor(greedy, dtype=torch.float64, device=device)
        self.advantages = advantages.flatten().to(device)
        self.lengths = torch.tensor(lengths, device=device)
        self.width = max(int(self.lengths.max()), 1)  # the dummy pack has one choice
        # An unscored sample has no tokens in the loss.
        self.loss_tokens = self.lengths * torch.tensor([reward is not None for reward in rewards], device=device)
        self.metrics = OldPolicyMetrics(settings)
        self.reference_is_old = False  # whether the reference has the old policy's weights, and so needs no pass
        self.packed_tokens = 0  # in this rank's packs
        self._recorded: set[int] = set()  # the samples whose old log-probs some rank has computed
        self._penalised: dict[int, Tensor] = {}  # the latest groups' [K, T] advantages, with the KL in their baseline
        self._batch_deviation: Tensor | None = None

    def allocate(self, micro_batches: Iterable[MicroBatch]) -> None:
        """Makes room for what the objective needs of this rank's samples. A baseline needs all samples' penalties."""
        kl, lengths = self.settings.kl, self.lengths.tolist()
        members = {member for micro_batch in micro_batches for member in micro_batch.own}
        own, none = [length * (member in members) for member, length in enumerate(lengths)], [0] * len(lengths)
        penalties = lengths if self.settings.kl_before_baseline else own if kl.in_reward else none
        self._old = Table(own, self.device)
        reads_reference = kl.as_loss or (kl.needs_reference and isinstance(self.settings.surrogate, Plugin))
        self._reference = Table(own if reads_reference else none, self.device)
        self._penalties = Table([min(n, 1) for n in penalties] if kl.by_sequence else penalties, self.device)

    def members_of(self, group: int) -> range:
        return range(group * self.group_size, (group + 1) * self.group_size)

    def has_gradient(self, group: int) -> bool:
        """A group whose advantages are all zero has no gradient, unless the loss has a further term.

        A user's surrogate may hold one.
        """
        settings = self.settings
        has_further_term = settings.kl.term != "none" or settings.entropy_bonus or settings.old_kl.penalty
        has_further_term = has_further_term or isinstance(settings.surrogate, Plugin)
        return bool(has_further_term or self.advantages[self.members_of(group)].any())

    def needs_other_samples(self, members: Sequence[int]) -> bool:
        """Whether these samples' advantages depend on the old log-probs of samples that are not among them."""
        return self.settings.kl_before_baseline and len(members) < len(self._baseline_groups(members)) * self.group_size

    def has_old(self, micro_batch: MicroBatch) -> bool:
        return not self._recorded.isdisjoint(micro_batch.members)

    @torch.no_grad()
    def record_old(
        self, micro_batch: MicroBatch, pack: Pack, old: PolicyOutputs, reference: Tensor, forward_kl: Tensor
    ) -> None:
        self._recorded.update(micro_batch.members)
        members = pack.members
        sampled = self._mask(self.lengths, members) & (not micro_batch.is_idle)
        self.metrics.add(old, self._sampler(members), reference, forward_kl, sampled)
        if not micro_batch.is_idle:
            self.packed_tokens += len(pack.token_ids)
            self._old.write(members, old.logprobs)
            self._reference.write(members, reference)
            mask = self._mask(self.loss_tokens, members)
            self._penalties.write(members, kl_in_reward(self.settings.kl, old.logprobs, reference, old.exact_kl, mask))

    def exchange_penalties(self, ranks: Ranks) -> None:
        """Gives every rank the penalties so far. It works once, while the other ranks' rows are still zero."""
        if self.settings.kl_before_baseline and self._recorded:
            ranks.sum(self._penalties.values)

    def targets(self, members: list[int], beta: float, weights: Tensor) -> Targets:
        """The inputs of these samples' loss that have no gradient."""
        mask = self._mask(self.loss_tokens, members)
        if self.settings.kl_before_baseline:
            by_token = self._penalised_advantages(members, beta)
        else:  # the penalty is zero, or it is subtracted after the baseline and the scaling
            by_token = torch.where(mask, self.advantages[members, None] - self._read_penalties(members, beta), 0)
        old, reference = (table.read(members, self.width) for table in (self._old, self._reference))
        targets = Targets(self._sampler(members), old, reference, by_token.to(old.dtype), mask, weights[members])
        if min_tokens := self.settings.random_prefix.min_tokens:
            return replace(targets, token_weights=token_weights(self.whole_lengths[members], min_tokens, self.width))
        return targets

    def sample_weights(self, members: list[int], max_new_tokens: int) -> Tensor:
        """For all the batch's samples: their weights in an update of these, by their lengths before any cut."""
        tokens = (self.whole_lengths * (self.loss_tokens > 0))[members, None]  # of a mask, only the row sums matter
        weights = torch.zeros_like(self.rewards)
        weights[members] = sample_weights(self.settings.aggregation, tokens, max_new_tokens)
        return weights

    def _penalised_advantages(self, members: list[int], beta: float) -> Tensor:
        """A KL penalty that enters the baseline is part of the reward, so the advantages are computed again with it."""
        known, groups = self._penalised, {member // self.group_size for member in members}
        self._penalised = {g: known[g] if g in known else self._penalise_group(g, beta) for g in groups}
        return torch.stack([self._penalised[member // self.group_size][member % self.group_size] for member in members])

    def _penalise_group(self, group: int, beta: float) -> Tensor:
        settings, members = self.settings, self.members_of(group)
        inputs = self.rewards[members], self._read_penalties(members, beta), self._mask(self.loss_tokens, members)
        rewards, penalties, mask = (each[None] for each in inputs)
        greedy = self.greedy_rewards[group, None]
        if settings.scale != "batch":
            return advantages(settings, rewards, penalties, mask, greedy=greedy)[0]
        # `advantages` would need the whole batch at once, padded and in float64, to find the same divisor.
        if self._batch_deviation is None:
            valid = (self.loss_tokens > 0)[None, :, None]
            returns = (self.rewards[:, None] - (beta * block).double() for block in self._penalties.column_blocks())
            self._batch_deviation = torch.stack([deviation(block[None], valid).max() for block in returns]).max()
        unscaled = settings.model_copy(update={"scale": "none"})
        return divide(advantages(unscaled, rewards, penalties.double(), mask, greedy=greedy)[0], self._batch_deviation)

    def _read_penalties(self, members: Sequence[int], beta: float) -> Tensor:
        """A whole sequence's penalty is stored once, and holds at every position."""
        rows = self._penalties.read(members, 1 if self.settings.kl.by_sequence else self.width)
        return beta * rows.expand(-1, self.width)

    def _sampler(self, members: Sequence[int]) -> Tensor:
        rows = np.zeros((len(members), self.width), np.float32)
        for member, row in zip(members, rows, strict=True):
            logprobs = self.trajectories[member].sampler_logprobs
            row[: len(logprobs)] = logprobs
        return torch.from_numpy(rows).to(self.device)

    def _mask(self, lengths: Tensor, members: Sequence[int]) -> Tensor:
        return torch.arange(self.width, device=self.device) < lengths[list(members), None]

    def _baseline_groups(self, members: Sequence[int]) -> Sequence[int]:
        """The groups that these samples' baselines and scales are computed from."""
        return self.groups if self.settings.scale == "batch" else sorted({m // self.group_size for m in members})
