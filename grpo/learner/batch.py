"""One step's samples as tensors, filled in as the passes over them are made."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.config.algorithm import AlgorithmSettings
from grpo.learner.packing import MicroBatch, Pack
from grpo.learner.ranks import Ranks
from grpo.objective.advantages import advantages
from grpo.objective.kl import kl_in_reward
from grpo.objective.loss import Scores, Targets
from grpo.types import ScoredGroup


class Batch:
    """Tensors are [S, T] or [S], where sample s is member s % K of group s // K.

    They hold one number for each token, so their padding costs next to nothing. The model never sees any.
    """

    def __init__(self, groups: Sequence[ScoredGroup], device: torch.device) -> None:
        self.trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        self.group_size = len(groups[0].trajectories)
        rewards = [reward for group in groups for reward in group.rewards]
        self.rewards = torch.tensor([reward or 0.0 for reward in rewards], dtype=torch.float64, device=device)
        logprobs = [torch.tensor(trajectory.sampler_logprobs) for trajectory in self.trajectories]
        self.sampler = pad_sequence(logprobs, batch_first=True).to(device)
        self.width = self.sampler.shape[1]
        lengths = torch.tensor([len(row) for row in logprobs], device=device)
        self.sampled = torch.arange(self.width, device=device) < lengths[:, None]
        scored = torch.tensor([reward is not None for reward in rewards], device=device)
        self.mask = self.sampled & scored[:, None]
        self.old, self.reference, self.entropy, self.exact_kl, self.forward_kl, self._advantages = (
            torch.zeros_like(self.sampler) for _ in range(6)
        )
        self.groups = range(len(groups))
        self._is_level = [len(set(group.rewards) - {None}) <= 1 for group in groups]
        self._scored: set[int] = set()  # by any rank
        self._own: list[int] = []  # by this one
        self._with_old: set[int] = set()  # known to this one
        self._exchanged = 0
        self._with_advantages: set[int] = set()

    def members_of(self, group: int) -> range:
        return range(group * self.group_size, (group + 1) * self.group_size)

    def has_gradient(self, settings: AlgorithmSettings, group: int) -> bool:
        """Equal rewards give advantages of exactly zero. A KL term has a gradient even then."""
        has_more = settings.kl.term != "none" or settings.entropy_bonus or settings.old_kl.penalty
        return bool(has_more) or not self._is_level[group]

    def advantage_scope(self, settings: AlgorithmSettings, members: Sequence[int]) -> Sequence[int]:
        """The groups that these samples' advantages are computed from."""
        return self.groups if settings.scale == "batch" else sorted({member // self.group_size for member in members})

    def depends_on_others(self, settings: AlgorithmSettings, members: Sequence[int]) -> bool:
        return len(members) < len(self.advantage_scope(settings, members)) * self.group_size

    def has_old(self, turn: MicroBatch) -> bool:
        return turn.members_by_rank[0][0] in self._scored

    def record_old(self, turn: MicroBatch, scores: Scores, reference: Tensor | None, forward_kl: Tensor | None) -> None:
        self._scored.update(turn.members)
        if not turn.is_idle:
            values = scores.logprobs, scores.entropy, scores.exact_kl, reference, forward_kl
            for table, rows in zip(self._tables, values, strict=True):
                if rows is not None:
                    table[turn.pack.members] = rows.detach()
            self._own += turn.pack.members
            self._with_old.update(turn.pack.members)

    def exchange(self, ranks: Ranks) -> None:
        """Gives every rank all that any has recorded."""
        if ranks.size > 1 and len(self._scored) > self._exchanged:
            for table in self._tables:
                own = table[self._own]
                table.zero_()[self._own] = own
                ranks.sum(table)
            self._with_old, self._exchanged = set(self._scored), len(self._scored)

    @property
    def _tables(self) -> tuple[Tensor, ...]:
        return self.old, self.entropy, self.exact_kl, self.reference, self.forward_kl

    def targets(self, settings: AlgorithmSettings, beta: float, pack: Pack, weights: Tensor) -> Targets:
        own = pack.members
        if not self._with_advantages.issuperset(own):
            scope = [list(self.members_of(group)) for group in self.advantage_scope(settings, own)]
            rows = torch.tensor(scope, device=self.old.device)
            penalties = beta * kl_in_reward(
                settings.kl, self.old[rows], self.reference[rows], self.exact_kl[rows], self.mask[rows]
            )
            self._advantages[rows] = advantages(settings, self.rewards[rows], penalties, self.mask[rows])
            # With a penalty in the reward, a sample that has no old log-probs yet is computed again later.
            known = not settings.kl.in_reward
            self._with_advantages.update(m for group in scope for m in group if known or m in self._with_old)
        return Targets(
            self.sampler[own], self.old[own], self.reference[own], self._advantages[own], self.mask[own], weights[own]
        )
