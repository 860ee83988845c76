"""Which groups a step trains on, and with which rewards."""

from collections.abc import Callable
from statistics import fmean

from grpo.learner.records import ScoredGroup, Trajectory
from grpo.objective.advantages import overlong_penalty
from grpo.objective.settings import AlgorithmSettings
from grpo.rollouts import Group, Rollout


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
