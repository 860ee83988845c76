"""Makes each step's batch: the next prompts are sampled and scored, and their advantages are computed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch

from grpo.cluster.actors import Call
from grpo.config.algorithm import AlgorithmSettings
from grpo.config.training import TrainSettings
from grpo.data.order import PromptOrder
from grpo.data.prompts import Prompt
from grpo.episodes.rollout import Rollout
from grpo.objective.advantages import advantages, overlong_penalty
from grpo.rollout.curriculum import Curriculum
from grpo.rollout.groups import (
    Group,
    GroupScorer,
    Sampler,
    group_metrics,
    metrics_by_source,
    sample_rows,
    thinned,
)
from grpo.runs.checkpoints import CurriculumState, RunState
from grpo.runs.secrets import Secrets
from grpo.sync.weights import WorkerOutdatedError
from grpo.types import Metrics, StepResult, TrainingGroup
from rewards.controls import RewardControl
from rollout_workers.types import Sampling


@dataclass(frozen=True)
class RolloutBatch:
    groups: list[Group]
    replaced: list[Group]  # the groups that dynamic sampling dropped; they are only logged
    for_learner: list[TrainingGroup]  # `groups` as token ids and rewards
    lag: int  # the number of steps between the weights that sampled it and those that learn from it
    data_positions: list[int]  # the position in the data after this batch
    curriculum: CurriculumState | None  # after this batch too, though later ones may have been made since
    curriculum_metrics: Metrics

    def sample_rows(self, secrets: Secrets, most_prompts: int | None) -> Iterator[dict[str, Any]]:
        flagged = [(group, False) for group in self.groups] + [(group, True) for group in self.replaced]
        for group, is_replaced in thinned(flagged, most_prompts):
            yield from sample_rows([group], secrets, replaced=is_replaced)


@dataclass
class BatchSource:
    """The scheduler's policy of whole batches: in lockstep, or with `max_staleness` ahead of the learner."""

    prompts: PromptOrder[Prompt]
    sampler: Sampler
    sampling: Sampling
    scorer: GroupScorer
    algorithm: AlgorithmSettings
    train: TrainSettings
    control: RewardControl | None
    max_staleness: int
    has_several_sources: bool
    timed: Callable[[str], AbstractContextManager[None]]
    curriculum: Curriculum | None = None
    buffer: dict[int, RolloutBatch] = field(default_factory=dict)  # the batches that were made ahead, by their step

    @property
    def is_exhausted(self) -> bool:
        """Whether no further batch can be made, as the curriculum has retired too many prompts."""
        return self.curriculum is not None and self.curriculum.is_exhausted

    @property
    def greedily(self) -> Sampling:
        return replace(self.sampling, samples=1, temperature=0, top_p=1, top_k=0, returns_kept=False)

    def resume(self, state: RunState) -> None:
        self.prompts.move_to(state.positions)
        if self.curriculum and state.curriculum:
            self.curriculum.restore(state.curriculum)

    def next(self, step: int) -> RolloutBatch:
        return self.buffer.pop(step, None) or self._make(step)

    def sample_ahead(self, step: int, learning: Sequence[Call[StepResult]] = ()) -> None:
        """Makes the batches of the next `max_staleness` steps, while the calls of `learning` are busy with `step`."""
        for later in range(step + 1, min(step + self.max_staleness, self.train.steps) + 1):
            positions, skipped = list(self.prompts.positions), list(self.prompts.skipped)
            try:
                if later not in self.buffer and not self.is_exhausted:
                    self.buffer[later] = self._make(later, lag=later - step)
            except WorkerOutdatedError:  # a replaced worker must wait for the update, so its prompts are put back
                self.prompts.positions, self.prompts.skipped = positions, skipped
                return

    def stop(self) -> None:
        """Gives up what was drawn for steps that will not come."""
        self.buffer.clear()
        self.sampler.scheduler.clear()

    def metrics(self, batch: RolloutBatch) -> Metrics:
        sampled = batch.groups + batch.replaced
        metrics = group_metrics(sampled) | batch.curriculum_metrics
        if waits := [rollout.waited for group in sampled for rollout in group.rollouts if rollout.messages]:
            metrics["time/environment"] = fmean(waits)
        if self.has_several_sources:
            metrics |= metrics_by_source(sampled, group_metrics)
        metrics |= {"staleness/lag": batch.lag} if self.max_staleness else {}
        return metrics | shaping_metrics(self.algorithm, batch.groups, batch.replaced, self.sampling.max_new_tokens)

    def _make(self, step: int, lag: int = 0) -> RolloutBatch:
        def resample(count: int, retry: int) -> list[Group]:
            return self._scored_groups(step, count, (self.train.seed, "retry", step, retry))

        drawn = self._scored_groups(step, self.train.prompts_per_step, (self.train.seed, "train", step))
        groups, replaced = replace_equal_groups(self.algorithm, drawn, resample)
        scored = [for_learner(self.algorithm, group, self.sampling.max_new_tokens) for group in groups]
        state, counts = None, {}
        if self.curriculum:  # only now, so that dynamic sampling cannot run out of prompts within a step
            self.curriculum.update(groups + replaced)
            state, counts = self.curriculum.state(), self.curriculum.metrics()
        return RolloutBatch(groups, replaced, scored, lag, list(self.prompts.positions), state, counts)

    def _scored_groups(self, step: int, count: int, seed_key: tuple[object, ...]) -> list[Group]:
        with self.timed("sample"):
            groups = self.sampler.draw(prompts := self.prompts.take(count), self.sampling, seed_key)
            # With the same seeds, an environment sets the greedy episode the same task as the group's.
            greedy = self.sampler.draw(prompts, self.greedily, seed_key) if self.algorithm.needs_greedy_sample else []
            for group, own in zip(groups, greedy, strict=False):
                (group.greedy,) = own.rollouts
        with self.timed("reward"):
            self.scorer.score(groups, step - 1, self.control)
        return groups


def compute_advantages(settings: AlgorithmSettings, groups: Sequence[TrainingGroup]) -> torch.Tensor:
    """Returns [G, K] advantages, one for each sample. An unscored sample has zero, and is in no baseline or scale.

    Nor is a group that learns from a teacher alone.
    A KL term that is placed in the reward needs the learner's log-probs, so `Reference.adjust` adds it later.
    """

    def table(rows: Iterable[Iterable[float | None]]) -> torch.Tensor:
        return torch.tensor(
            [[torch.nan if value is None else value for value in row] for row in rows], dtype=torch.float64
        )

    with torch.device("cpu"):  # whatever default the user's program has set
        rewards, parts = table([reward or 0.0 for reward in group.rewards] for group in groups), []
        is_scored = torch.tensor([[reward is not None for reward in group.rewards] for group in groups])
        lengths = table([trajectory.length for trajectory in group.trajectories] for group in groups)
        (greedy,) = table([[group.greedy_reward for group in groups]])
        for label in dict.fromkeys(label for group in groups for label in group.parts):
            absent = 0.0, (None,) * rewards.shape[1]  # the groups' sources may have different rewards
            weights, values = zip(*(group.parts.get(label, absent) for group in groups), strict=True)
            parts.append((table([weights])[0], table(values)))
        is_scored &= torch.tensor([[group.is_rewarded] for group in groups])
        inputs = rewards, torch.zeros_like(rewards)[..., None], is_scored[..., None]
        return advantages(settings, *inputs, lengths if lengths.numel() else None, greedy, parts)[..., 0]


def for_learner(settings: AlgorithmSettings, group: Group, max_new_tokens: int) -> TrainingGroup:
    """Keeps only what the learner needs, and subtracts the penalty for overlong samples from the rewards."""

    def penalty(rollout: Rollout) -> float:
        return overlong_penalty(settings.overlong, max(rollout.lengths, default=0), max_new_tokens)

    def shaped(rollout: Rollout | None) -> float | None:
        return None if not rollout or (reward := _reward(settings, rollout)) is None else reward - penalty(rollout)

    parts = {}
    if settings.separate_rewards:
        weights = {label: weight for label, weight in group.weights.items() if weight}
        parts = {label: (w, tuple(r.score.parts.get(label) for r in group.rollouts)) for label, w in weights.items()}
        if full := settings.overlong.penalty:  # a reward of its own, under a name that no label can have
            parts["overlong penalty"] = full, tuple(-penalty(rollout) / full for rollout in group.rollouts)
    parts = {label: (weight, _failed_last(group, values, weight)) for label, (weight, values) in parts.items()}
    rewards = _failed_last(group, tuple(map(shaped, group.rollouts)))
    is_rewarded = group.is_rewarded or settings.overlong.penalty > 0
    return TrainingGroup(group.trajectories(), rewards, shaped(group.greedy), parts, is_rewarded)


def replace_equal_groups(
    settings: AlgorithmSettings, groups: list[Group], resample: Callable[[int, int], list[Group]]
) -> tuple[list[Group], list[Group]]:
    """DAPO's dynamic sampling. Returns the groups to train on, and those that were replaced.

    `resample` is given the number of new groups that are needed, and the number of the retry.
    """
    groups, replaced = list(groups), []
    retries = settings.dynamic_sampling.max_retries if settings.dynamic_sampling.enabled else 0
    for retry in range(1, retries + 1):
        indices = [i for i, group in enumerate(groups) if group.is_rewarded and _has_no_advantage(settings, group)]
        if not indices:
            break
        for index, group in zip(indices, resample(len(indices), retry), strict=True):
            replaced.append(groups[index])
            groups[index] = group
    return groups, replaced


def shaping_metrics(
    settings: AlgorithmSettings, groups: list[Group], replaced: list[Group], max_new_tokens: int
) -> dict[str, float]:
    metrics, rewarded = {}, [group for group in groups if group.is_rewarded]
    if rewarded and len(rewarded[0].rollouts) > 1:
        metrics["groups/equal_fraction"] = fmean(_all_equal(settings, group) for group in rewarded)
    if rewarded and not settings.follows_reward_differences:
        metrics["groups/zero_advantage_fraction"] = fmean(_has_no_advantage(settings, group) for group in rewarded)
    if settings.dynamic_sampling.enabled:
        metrics["groups/replaced"] = len(replaced)
    if settings.overlong.penalty:
        lengths = [max(rollout.lengths, default=0) for group in groups for rollout in group.rollouts]
        metrics["overlong/penalty"] = fmean(overlong_penalty(settings.overlong, n, max_new_tokens) for n in lengths)
    return metrics


def _failed_last(group: Group, values: tuple[float | None, ...], weight: float = 1) -> tuple[float | None, ...]:
    """Neither a penalty for length nor rewards that are scaled apart may lift a failed sample over a scored one."""
    worst = (max if weight < 0 else min)((value for value in values if value is not None), default=None)
    pairs = zip(group.rollouts, values, strict=True)
    return tuple(worst if rollout.score.ranks_last and value is not None else value for rollout, value in pairs)


def _reward(settings: AlgorithmSettings, rollout: Rollout) -> float | None:
    """An episode that was lost before its first turn says nothing about the policy, so it is in no baseline."""
    is_masked = settings.overlong.mask_truncated and rollout.finish_reason in ("length", "max_context")
    return None if is_masked or not rollout.turns else rollout.score.total


def _has_no_advantage(settings: AlgorithmSettings, group: Group) -> bool:
    """Whether the group's advantages are all zero. Like `_all_equal`, it ignores the overlong penalty."""
    if settings.follows_reward_differences:
        return _all_equal(settings, group)
    alone = settings.model_copy(
        update={"whiten": False, "overlong": settings.overlong.model_copy(update={"penalty": 0})}
    )
    return not compute_advantages(alone, [for_learner(alone, group, max_new_tokens=1)]).any()


def _all_equal(settings: AlgorithmSettings, group: Group) -> bool:
    """As in DAPO, this ignores the overlong penalty: a difference in length alone says nothing about the task."""
    return len({_reward(settings, rollout) for rollout in group.rollouts} - {None}) <= 1
