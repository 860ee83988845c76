"""Thins a batch that the reference has scored. grpo/objective/thinning.py has the method."""

from collections.abc import Sequence

import numpy as np
import torch

from grpo.learner.batch import Batch
from grpo.learner.metrics import add_kl_estimates
from grpo.learner.reference import Reference
from grpo.objective.thinning import chances, draw_kept, gradient_sizes


class Thinning:
    """The ranks share out the groups, and all come to the same draw."""

    def __init__(self, batch: Batch, reference: Reference) -> None:
        self.batch, self.reference, self.ranks = batch, reference, reference.models.ranks
        self.own_groups = batch.groups[self.ranks.rank :: self.ranks.size]

    def draw(self, beta: float, seed: Sequence[int]) -> None:
        """Sets `batch.counts`."""
        batch, squares = self.batch, torch.zeros(len(self.batch.groups), dtype=torch.float64, device=self.ranks.device)
        weights = batch.sample_weights(list(range(len(batch.trajectories))), self.reference.models.spec.max_new_tokens)
        for group in self.own_groups:
            members = batch.members_of(group)
            inputs = *self._logprobs(members), batch.advantages[members], batch.loss_mask(members)
            squares[group] = (weights[members] * gradient_sizes(self.reference.kl, beta, *inputs)).square().sum()
        chance, has_tokens = np.ones(len(squares)), batch.lengths.view(len(squares), -1).any(1).cpu().numpy()
        chance[has_tokens] = chances(self.ranks.sum(squares).cpu().numpy()[has_tokens])
        chance[list(filter(batch.has_gradient, batch.groups))] = 1
        counts = draw_kept(chance, seed) / chance
        batch.counts = torch.from_numpy(counts.repeat(batch.group_size)).to(self.ranks.device)

    def complete_means(self) -> None:
        """Makes the entropy and the KL unbiased for the whole batch, after the policy's passes.

        The sampler's log-probs stand in for the policy's in every group, and the kept groups correct the difference.
        """
        batch = self.batch
        for members in (batch.members_of(group) for group in self.own_groups if not batch.has_gradient(group)):
            sampler, reference = self._logprobs(members)
            sampled, rest = batch.sampled(members), 1 - batch.counts[members]
            batch.means.add({"entropy": -sampler}, sampled, rest)
            add_kl_estimates(batch.means, sampler, reference, sampled, rest)

    def _logprobs(self, members: range) -> tuple[torch.Tensor, torch.Tensor]:
        """The sampler's and the reference's. One that equals the policy has made no pass."""
        sampler, scored = self.batch.sampler_logprobs(members), self.reference.scored
        return sampler, scored.read(members, self.batch.width) if scored else sampler
