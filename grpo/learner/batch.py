"""One step's samples as tensors. The log-probs are filled in as the forward passes over them are made."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.config.algorithm import AlgorithmSettings
from grpo.learner.packing import MicroBatch
from grpo.learner.ranks import Ranks
from grpo.objective.advantages import advantages
from grpo.objective.kl import kl_in_reward
from grpo.objective.loss import PolicyOutputs, Targets
from grpo.types import TrainingGroup


class Batch:
    """Tensors are [S, T] or [S], for S samples of up to T tokens. Sample s is member s % K of group s // K.

    They hold one number for each token, so their padding costs next to nothing. The model never sees any padding.
    """

    def __init__(
        self, settings: AlgorithmSettings, groups: Sequence[TrainingGroup], advantages: Tensor, device: torch.device
    ) -> None:
        self.settings, self.groups, self.group_size = settings, range(len(groups)), len(groups[0].trajectories)
        self.trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        rewards = [reward for group in groups for reward in group.rewards]
        self.rewards = torch.tensor([reward or 0.0 for reward in rewards], dtype=torch.float64, device=device)
        self.advantages = advantages.flatten().to(device)
        logprobs = [torch.tensor(trajectory.sampler_logprobs) for trajectory in self.trajectories]
        self.sampler = pad_sequence(logprobs, batch_first=True).to(device)
        self.width = self.sampler.shape[1]
        lengths = torch.tensor([len(row) for row in logprobs], device=device)
        self.sampled = torch.arange(self.width, device=device) < lengths[:, None]
        scored = torch.tensor([reward is not None for reward in rewards], device=device)
        self.mask = self.sampled & scored[:, None]
        self.old, self.reference, self.entropy, self.exact_kl, self.forward_kl = (
            torch.zeros_like(self.sampler) for _ in range(5)
        )
        self._recorded: set[int] = set()  # the samples whose old log-probs some rank has computed
        self._recorded_here: list[int] = []
        self._exchanged = 0  # how many had been recorded at the last `all_reduce`
        self._penalised: dict[int, Tensor] = {}  # [K, T] advantages by group, with the KL penalty in their baseline

    def members_of(self, group: int) -> range:
        return range(group * self.group_size, (group + 1) * self.group_size)

    def has_gradient(self, group: int) -> bool:
        """A group whose advantages are all zero has no gradient, unless the loss has a further term."""
        settings = self.settings
        has_further_term = settings.kl.term != "none" or settings.entropy_bonus or settings.old_kl.penalty
        return bool(has_further_term or self.advantages[self.members_of(group)].any())

    def needs_other_samples(self, members: Sequence[int]) -> bool:
        """Whether these samples' advantages depend on the old log-probs of samples that are not among them."""
        return self.settings.kl.before_baseline and len(members) < len(self._baseline_groups(members)) * self.group_size

    def has_old(self, micro_batch: MicroBatch) -> bool:
        return micro_batch.members[0] in self._recorded

    def record_old(
        self, micro_batch: MicroBatch, outputs: PolicyOutputs, reference: Tensor | None, forward_kl: Tensor | None
    ) -> None:
        self._recorded.update(micro_batch.members)
        if not micro_batch.is_idle:
            values = outputs.logprobs, outputs.entropy, outputs.exact_kl, reference, forward_kl
            for table, rows in zip(self._tables, values, strict=True):
                if rows is not None:
                    table[micro_batch.pack.members] = rows.detach()
            self._recorded_here += micro_batch.pack.members

    def all_reduce(self, ranks: Ranks) -> None:
        """Gives every rank what the others have recorded. Each zeroes the rows that are not its own, and all add up."""
        if ranks.size > 1 and len(self._recorded) > self._exchanged:
            for table in self._tables:
                own = table[self._recorded_here]
                table.zero_()[self._recorded_here] = own
                ranks.sum(table)
            self._exchanged = len(self._recorded)

    def targets(self, members: list[int], beta: float, weights: Tensor) -> Targets:
        """The inputs of these samples' loss that have no gradient."""
        kl, mask = self.settings.kl, self.mask[members]
        if kl.before_baseline:
            by_token = self._penalised_advantages(members, beta)
        else:  # the penalty is zero, or it is subtracted after the baseline and the scaling
            by_token = torch.where(mask, self.advantages[members, None] - self._penalties(members, beta), 0)
        old, reference = self.old[members], self.reference[members]
        return Targets(self.sampler[members], old, reference, by_token.to(old.dtype), mask, weights[members])

    def _penalised_advantages(self, members: list[int], beta: float) -> Tensor:
        """A KL penalty that enters the baseline is part of the reward, so the advantages are computed again with it."""
        groups = self._baseline_groups(members)
        if any(group not in self._penalised for group in groups):
            rows = torch.tensor([list(self.members_of(group)) for group in groups], device=self.old.device)
            found = advantages(self.settings, self.rewards[rows], self._penalties(rows, beta), self.mask[rows])
            self._penalised.update(zip(groups, found, strict=True))
        return torch.stack([self._penalised[member // self.group_size][member % self.group_size] for member in members])

    def _penalties(self, rows: Tensor | list[int], beta: float) -> Tensor:
        logprobs = self.old[rows], self.reference[rows]
        return beta * kl_in_reward(self.settings.kl, *logprobs, self.exact_kl[rows], self.mask[rows])

    def _baseline_groups(self, members: Sequence[int]) -> Sequence[int]:
        """The groups that these samples' baselines and scales are computed from."""
        return self.groups if self.settings.scale == "batch" else sorted({m // self.group_size for m in members})

    @property
    def _tables(self) -> tuple[Tensor, ...]:
        return self.old, self.entropy, self.exact_kl, self.reference, self.forward_kl
