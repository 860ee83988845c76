"""One step's samples on one rank, and what its forward passes have found out about them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from grpo.config.algorithm import AlgorithmSettings
from grpo.learner.metrics import Means
from grpo.learner.packing import MicroBatch, Pack
from grpo.objective.loss import PolicyOutputs, Targets, mismatch_weights, sample_weights
from grpo.objective.random_prefix import draw_lengths, token_weights
from grpo.types import TrainingGroup, Trajectory

BLOCK_TOKENS = 2**17  # how many are padded at once for a statistic of the whole batch


class Table:
    """A number for each token of some samples, without padding. Rows that it has no room for read as zeros."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.starts = lengths, [0, *accumulate(lengths)]
        self.values = torch.zeros(self.starts[-1], device=device)

    def write(self, members: Sequence[int], rows: Tensor) -> None:
        for member, row in zip(members, rows, strict=False):  # an idle rank has a row, and no member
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
        self.means, self.recorded = Means(), set[int]()  # the samples whose old log-probs some rank has computed
        self.counts = torch.ones_like(self.rewards)  # how often each sample counts: after thinning, 0 or 1 / its chance
        self.packed_tokens = 0  # in this rank's packs

    def allocate(self, micro_batches: Iterable[MicroBatch]) -> None:
        """Makes room for this rank's samples."""
        members = {member for micro_batch in micro_batches for member in micro_batch.own}
        self.own_lengths = [length * (member in members) for member, length in enumerate(self.lengths.tolist())]
        self._old = Table(self.own_lengths, self.device)

    def members_of(self, group: int) -> range:
        return range(group * self.group_size, (group + 1) * self.group_size)

    def has_gradient(self, group: int) -> bool:
        """A group whose advantages are all zero has no gradient, unless the loss has a further term."""
        return self.settings.has_further_term or bool(self.advantages[self.members_of(group)].any())

    def is_kept(self, group: int) -> bool:
        return bool(self.counts[group * self.group_size])

    def has_old(self, micro_batch: MicroBatch) -> bool:
        return not self.recorded.isdisjoint(micro_batch.members)

    def record_old(self, micro_batch: MicroBatch, pack: Pack, old: PolicyOutputs) -> Tensor:
        """Returns where tokens were sampled. An idle rank has none, but adds to the same metrics as the others."""
        self.recorded.update(micro_batch.members)
        sampler, sampled = self.sampler_logprobs(pack.members), self.sampled(pack.members) & bool(micro_batch.own)
        self.means.add({"entropy": old.entropy}, sampled, self.counts[pack.members])
        self.means.add({"logprob_gap": (sampler - old.logprobs).abs()}, sampled)
        if self.settings.mismatch.correction != "none":
            weights, outside = mismatch_weights(self.settings.mismatch, old.logprobs, sampler, sampled)
            self.means.add({"mismatch/weight": weights, "mismatch/bounded_fraction": outside}, sampled)
        if micro_batch.own:
            self.packed_tokens += len(pack.token_ids)
            self._old.write(pack.members, old.logprobs)
        return sampled

    def targets(self, members: list[int], weights: Tensor) -> Targets:
        """The inputs of these samples' loss that have no gradient, before any frozen model has added to them."""
        mask, old = self.loss_mask(members), self._old.read(members, self.width)
        by_token = torch.where(mask, self.advantages[members, None], 0).float()
        targets = Targets(self.sampler_logprobs(members), old, torch.zeros_like(old), by_token, mask, weights[members])
        if min_tokens := self.settings.random_prefix.min_tokens:
            return replace(targets, token_weights=token_weights(self.whole_lengths[members], min_tokens, self.width))
        return targets

    def sampled(self, members: Sequence[int]) -> Tensor:
        return self._mask(self.lengths, members)

    def loss_mask(self, members: Sequence[int]) -> Tensor:
        return self._mask(self.loss_tokens, members)

    def sample_weights(self, members: list[int], max_new_tokens: int) -> Tensor:
        """For all the batch's samples: their weights in an update of these, by their lengths before any cut."""
        tokens = (self.whole_lengths * (self.loss_tokens > 0))[members, None]  # of a mask, only the row sums matter
        weights = torch.zeros_like(self.rewards)
        weights[members] = sample_weights(self.settings.aggregation, tokens, max_new_tokens)
        return weights * self.counts

    def sampler_logprobs(self, members: Sequence[int]) -> Tensor:
        rows = np.zeros((len(members), self.width), np.float32)
        for member, row in zip(members, rows, strict=True):
            logprobs = self.trajectories[member].sampler_logprobs
            row[: len(logprobs)] = logprobs
        return torch.from_numpy(rows).to(self.device)

    def _mask(self, lengths: Tensor, members: Sequence[int]) -> Tensor:
        return torch.arange(self.width, device=self.device) < lengths[list(members), None]
