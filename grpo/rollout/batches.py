"""MERGED: Each step's batch: drawn and scored when it is needed, or up to `max_staleness` steps before.

Which groups a step trains on, and with which rewards.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from grpo.config.algorithm import AlgorithmSettings
from grpo.data.order import PromptOrder
from grpo.errors import WorkerBehindError
from grpo.objective.advantages import overlong_penalty
from grpo.preflight.plan import Plan
from grpo.rollout.groups import Group, Rollout, draw, score
from grpo.rollout.pool import Pool
from grpo.types import ScoredGroup, Trajectory


def _reward(settings: AlgorithmSettings, rollout: Rollout) -> float | None:
    return None if settings.overlong.mask_truncated and not rollout.sample.finished else rollout.score.total


def all_equal(settings: AlgorithmSettings, group: Group) -> bool:
    """Judged before the overlong penalty, as in DAPO: a difference in length alone says nothing of the task."""
    return len({_reward(settings, rollout) for rollout in group.rollouts} - {None}) <= 1


def fill_batch(
    settings: AlgorithmSettings, size: int, roll_out: Callable[[int, int], list[Group]]
) -> tuple[list[Group], list[Group]]:
    """`size` groups to train on, and those that dynamic sampling replaced. `roll_out` takes a count and a retry."""
    groups, replaced = roll_out(size, 0), []
    for retry in range(1, settings.dynamic_sampling.max_retries + 1 if settings.dynamic_sampling.enabled else 1):
        places = [place for place, group in enumerate(groups) if all_equal(settings, group)]
        if not places:
            break
        for place, group in zip(places, roll_out(len(places), retry), strict=True):
            replaced.append(groups[place])
            groups[place] = group
    return groups, replaced


def for_learner(settings: AlgorithmSettings, group: Group, max_new_tokens: int) -> ScoredGroup:
    def shaped(rollout: Rollout) -> float | None:
        reward, length = _reward(settings, rollout), len(rollout.sample.token_ids)
        return None if reward is None else reward - overlong_penalty(settings.overlong, length, max_new_tokens)

    trajectories = (Trajectory.from_sample(tuple(group.prompt.token_ids), rollout.sample) for rollout in group.rollouts)
    return ScoredGroup(tuple(trajectories), tuple(map(shaped, group.rollouts)))


def shaping_metrics(
    settings: AlgorithmSettings, groups: list[Group], replaced: list[Group], max_new_tokens: int
) -> dict[str, float]:
    metrics = {"groups/equal_fraction": fmean(all_equal(settings, group) for group in groups)}
    if settings.dynamic_sampling.enabled:
        metrics["groups/replaced"] = len(replaced)
    if settings.overlong.penalty:
        lengths = [len(rollout.sample.token_ids) for group in groups for rollout in group.rollouts]
        metrics["overlong/penalty"] = fmean(overlong_penalty(settings.overlong, n, max_new_tokens) for n in lengths)
    return metrics


@dataclass(frozen=True)
class Drawn:
    groups: list[Group]
    replaced: list[Group]  # by dynamic sampling
    lag: int  # the steps between the weights that drew it and those that learn from it
    positions: list[int]  # in the data afterwards


class Supply:
    def __init__(self, plan: Plan, pool: Pool, timed: Callable[[str], AbstractContextManager[None]]) -> None:
        self.plan, self.config, self.pool, self.timed = plan, plan.config, pool, timed
        weights = [share.source.weight for share in plan.train]
        self.prompts = PromptOrder(
            [share.prompts for share in plan.train], weights, plan.config.train.seed, plan.config.data.shuffle
        )
        self._waiting: dict[int, Drawn] = {}

    def take(self, step: int) -> Drawn:
        return self._waiting.pop(step, None) or self._draw(step, lag=0)

    def work_ahead(self, step: int) -> None:
        """While the learner takes that step. No batch is drawn for one that is further off, which is the bound."""
        for later in range(step + 1, min(step + self.config.max_staleness, self.config.train.steps) + 1):
            positions = list(self.prompts.positions)
            try:
                if later not in self._waiting:
                    with self.pool.keeping_weights():
                        self._waiting[later] = self._draw(later, lag=later - step)
            except WorkerBehindError:  # a new one, which can have weights only once the learner has done
                self.prompts.positions = positions
                return

    def _draw(self, step: int, lag: int) -> Drawn:
        config = self.config
        groups, replaced = fill_batch(config.algorithm, config.train.prompts_per_step, partial(self._roll_out, step))
        return Drawn(groups, replaced, lag, list(self.prompts.positions))

    def _roll_out(self, step: int, count: int, retry: int) -> list[Group]:
        """Draws and scores a group for each of the next `count` prompts."""
        plan, prompts = self.plan, self.prompts.take(count)
        stream = (self.config.train.seed, *(("retry", step, retry) if retry else ("train", step)))
        with self.timed("sample"):
            samples = draw(self.pool, prompts, plan.sampling, *stream)
        with self.timed("reward"):
            return score(plan, prompts, samples, step - 1, *stream, control=self.config.control)
