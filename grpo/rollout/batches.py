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
from grpo.objective.advantages import advantages, overlong_penalty
from grpo.rollout.curriculum import Curriculum
from grpo.rollout.groups import (
    Group,
    GroupScorer,
    Rollout,
    UnscoredGroups,
    group_metrics,
    metrics_by_source,
    sample_groups,
    sample_rows,
    thinned,
)
from grpo.rollout.player import EpisodePlayer
from grpo.rollout.pool import WorkerPool
from grpo.rollout.sync import WorkerOutdatedError
from grpo.runs.checkpoints import CurriculumState, RunState
from grpo.runs.secrets import Secrets
from grpo.types import GroupAddress, Metrics, StepResult, TrainingGroup
from rewards.controls import Control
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

    def addresses(self) -> tuple[list[GroupAddress | TrainingGroup], list[Any]]:
        """`for_learner` as references to the engines' outputs, which Ray resolves if each is an argument of a call.

        Episodes are put together in the driver, so they go as they are.
        """
        groups, outputs = list[GroupAddress | TrainingGroup](self.for_learner), dict[Any, int]()
        for number, (group, given) in enumerate(zip(self.groups, self.for_learner, strict=True)):
            if group.stored is not None:
                output = outputs.setdefault(group.stored.ref, len(outputs))
                place, prompt_ids = group.stored.place, given.trajectories[0].prefix
                groups[number] = GroupAddress(output, place, prompt_ids, given.rewards, given.greedy_reward)
        return groups, list(outputs)

    def sample_rows(self, secrets: Secrets, most_prompts: int | None) -> Iterator[dict[str, Any]]:
        flagged = [(group, False) for group in self.groups] + [(group, True) for group in self.replaced]
        for group, is_replaced in thinned(flagged, most_prompts):
            yield from sample_rows([group], secrets, replaced=is_replaced)


@dataclass
class BatchSource:
    prompts: PromptOrder[Prompt]
    pool: WorkerPool
    sampling: Sampling
    scorer: GroupScorer
    algorithm: AlgorithmSettings
    train: TrainSettings
    control: Control | None
    max_staleness: int
    has_several_sources: bool
    timed: Callable[[str], AbstractContextManager[None]]
    player: EpisodePlayer | None = None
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

    def sample(self, step: int) -> UnscoredGroups:
        return self._sample(self.train.prompts_per_step, (self.train.seed, "train", step))

    def score(self, step: int, samples: UnscoredGroups, lag: int = 0) -> RolloutBatch:
        def resample(count: int, retry: int) -> list[Group]:
            return self._score(step, self._sample(count, (self.train.seed, "retry", step, retry)))

        groups, replaced = replace_equal_groups(self.algorithm, self._score(step, samples), resample)
        scored = [for_learner(self.algorithm, group, self.sampling.max_new_tokens) for group in groups]
        state, counts = None, {}
        if self.curriculum:  # only now, so that dynamic sampling cannot run out of prompts within a step
            self.curriculum.update(groups + replaced)
            state, counts = self.curriculum.state(), self.curriculum.metrics()
        return RolloutBatch(groups, replaced, scored, lag, list(self.prompts.positions), state, counts)

    def sample_ahead(self, step: int, learning: Sequence[Call[StepResult]] = ()) -> None:
        """Makes the batches of the next `max_staleness` steps, while the calls of `learning` are busy with `step`."""
        for later in range(step + 1, min(step + self.max_staleness, self.train.steps) + 1):
            positions, skipped = list(self.prompts.positions), list(self.prompts.skipped)
            try:
                if later not in self.buffer and not self.is_exhausted:
                    self.buffer[later] = self.score(later, self.sample(later), lag=later - step)
            except WorkerOutdatedError:  # a replaced worker must wait for the update, so its prompts are put back
                self.prompts.positions, self.prompts.skipped = positions, skipped
                return

    def stop(self) -> None:
        """Gives up what was drawn for steps that will not come."""
        self.buffer.clear()

    def metrics(self, batch: RolloutBatch) -> Metrics:
        sampled = batch.groups + batch.replaced
        metrics = group_metrics(sampled) | batch.curriculum_metrics
        if episodes := [rollout.episode for group in sampled for rollout in group.rollouts if rollout.episode]:
            metrics["time/environment"] = fmean(episode.waited for episode in episodes)
        if self.has_several_sources:
            metrics |= metrics_by_source(sampled, group_metrics)
        return metrics | shaping_metrics(self.algorithm, batch.groups, batch.replaced, self.sampling.max_new_tokens)

    def _sample(self, count: int, seed_key: tuple[object, ...]) -> UnscoredGroups:
        with self.timed("sample"):
            samples = sample_groups(self.pool, self.prompts.take(count), self.sampling, seed_key, self.player)
            if not self.algorithm.needs_greedy_sample:
                return samples
            # With the same seeds, an environment sets the greedy episode the same task as the group's.
            greedy = sample_groups(self.pool, samples.prompts, self.greedily, seed_key, self.player)
            return replace(samples, greedy=greedy)

    def _score(self, step: int, samples: UnscoredGroups) -> list[Group]:
        with self.timed("reward"):
            return self.scorer.score(samples, step - 1, self.control)


def compute_advantages(settings: AlgorithmSettings, groups: Sequence[TrainingGroup]) -> torch.Tensor:
    """Returns [G, K] advantages, one for each sample. An unscored sample has zero, and is in no baseline or scale.

    Nor is a group that learns from a teacher alone.
    A KL term that is placed in the reward needs the learner's log-probs, so `Batch.targets` adds it later.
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
        return overlong_penalty(settings.overlong, rollout.longest_turn, max_new_tokens)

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
        lengths = [rollout.longest_turn for group in groups for rollout in group.rollouts]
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
    return None if is_masked or not rollout.longest_turn else rollout.score.total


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
