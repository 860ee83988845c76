"""The `teacher` section."""

from typing import Literal

from pydantic import Field

from grpo.config import Section
from grpo.config.algorithm import AlgorithmSettings
from rewards.marks import Experiment, Files, Training

TEACHER_KL = "teacher/kl"  # the name of the metric


class TeacherSettings(Section):
    """[On-policy distillation](algorithms.md#distillation): a second model scores each sampled token."""

    name: Experiment[Files[str]] = Field(min_length=1)
    """The teacher's id on the Hugging Face Hub, a folder with safetensors weights, or a checkpoint. It must have the
    same tokenizer as `model.name`."""
    revision: Experiment[Files[str | None]] = Field(None, min_length=1)
    """The branch, tag or commit of a teacher on the hub."""
    weight: Training[float] = Field(1.0, ge=0)
    """The factor on the teacher's part of the objective, against that of the rewards. With 0, the KL to the teacher is
    only logged."""
    kl: Training[Literal["sampled", "exact"]] = "sampled"
    """`sampled` adds log π_teacher − log π to each token's advantage. `exact` adds the KL to the teacher over the whole
    vocabulary to each token's loss. That has the same expected gradient with less noise, and takes more memory."""

    @property
    def is_exact(self) -> bool:
        return self.kl == "exact"

    def summary(self, algorithm: AlgorithmSettings, has_rewards: bool, lacks_peers: bool) -> str:
        """The whole objective in words. `has_rewards` counts only those with a weight."""
        distillation = f"the {self.kl} KL to the teacher, weight {self.weight:g}"
        if has_rewards and not lacks_peers:
            return f"{algorithm.summary()}; and {distillation}"
        kl = "" if algorithm.kl.term == "none" else f"; and to the reference, {algorithm.kl.summary()}"
        unused = ". A group of one has no baseline, so rewards are only logged" if has_rewards else ""
        return f"{distillation}, {algorithm.aggregation} aggregation{kl}{unused}"

    def check(self, algorithm: AlgorithmSettings, has_rewards: bool, lacks_peers: bool, is_control: bool) -> None:
        """Refuses the settings of other sections that cannot go with this teacher."""
        rewards_teach = has_rewards and not lacks_peers
        if self.is_exact and algorithm.kl.needs_full_vocabulary:
            raise ValueError(
                "teacher.kl=exact cannot go with an exact KL to the reference, as only one model is compared over the "
                "whole vocabulary. Set teacher.kl=sampled, or change algorithm.kl.term and algorithm.kl.measure"
            )
        if lacks_peers and algorithm.kl_before_baseline:
            raise ValueError(
                f"rollout.group_size: with 1, the baseline would cancel the KL penalty of {algorithm.kl.term}. "
                "Set algorithm.kl.enters=after-scaling, or choose a term in the loss"
            )
        if algorithm.advantage and not has_rewards:
            raise ValueError(
                "algorithm.advantage is given the rewards, and none has a weight here. To change what the teacher's "
                "advantages do, use algorithm.surrogate"
            )
        if not (self.weight or rewards_teach):
            raise ValueError("teacher.weight is 0 and no rewards are compared, so there is nothing to learn. Raise it")
        if algorithm.dynamic_sampling.enabled and not rewards_teach:
            raise ValueError(
                "dynamic sampling needs rewards that can differ within a group, and would replace every group here. "
                "Set algorithm.dynamic_sampling.enabled=false"
            )
        if is_control and not rewards_teach:
            raise ValueError("`control` replaces the rewards, and this run learns from its teacher alone. Remove it")
