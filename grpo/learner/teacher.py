"""On-policy distillation. A teacher's KL is either k1 in each token's advantage, or the term `exact-as-loss`."""

from dataclasses import replace

import torch
from torch import Tensor

from grpo.config.algorithm import AlgorithmSettings, KLSettings
from grpo.config.teacher import TEACHER_KL, TeacherSettings
from grpo.learner.batch import Batch, Table
from grpo.learner.frozen import Frozen, Scores
from grpo.learner.policy import Policy
from grpo.objective.kl import k1
from grpo.objective.loss import PolicyOutputs, Targets, policy_loss


class Teacher(Frozen):
    name = "teacher"

    def __init__(self, policy: Policy, settings: TeacherSettings, algorithm: AlgorithmSettings) -> None:
        super().__init__(policy)
        self.settings = settings
        self._exact_term = AlgorithmSettings(kl=KLSettings(term="exact-as-loss"), mismatch=algorithm.mismatch)

    def begin(self, batch: Batch) -> None:
        self.batch, self._kl = batch, Table(batch.own_lengths, batch.device)

    def is_compared(self, is_first_pass: bool) -> bool:
        return self.settings.is_exact

    def record(self, members: list[int], old: PolicyOutputs, scores: Scores, sampled: Tensor) -> None:
        kl = old.exact_kl if self.settings.is_exact else k1(old.logprobs, scores.logprobs)
        self.batch.means.add({TEACHER_KL: kl}, sampled)
        self._kl.write(members, kl)

    def adjust(self, members: list[int], beta: float, targets: Targets) -> Targets:
        if self.settings.is_exact:
            return targets
        penalties = torch.where(targets.mask, self.settings.weight * self._kl.read(members, self.batch.width), 0)
        return replace(targets, advantages=targets.advantages - penalties)

    def end_step(self, step: int) -> None:
        del self.batch, self._kl

    def loss(self, outputs: PolicyOutputs, targets: Targets) -> Tensor | float:
        if not self.settings.is_exact:
            return 0.0
        without_rewards = replace(targets, advantages=torch.zeros_like(targets.advantages))
        return policy_loss(self._exact_term, self.settings.weight, outputs, without_rewards).value
