"""From prompts to scored groups, and what is logged about them. A group is the k samples for one prompt."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from statistics import fmean, pstdev
from typing import Any, TypeVar

import numpy as np

from grpo.data.order import derive_seed
from grpo.data.prompts import Prompt
from grpo.rollout.episodes import Episode, episode_metrics
from grpo.rollout.player import EpisodePlayer
from grpo.rollout.pool import StoredGroup, WorkerPool
from grpo.rollout.reward_inputs import reward_inputs, special_token_ids
from grpo.runs.logs import key_in
from grpo.runs.secrets import Secrets
from grpo.types import Metrics, Trajectory
from rewards.controls import LABEL, Control, under_control
from rewards.failures import WHOLE_BATCH
from rewards.records import ENVIRONMENT, Progress, RewardInput, Score
from rewards.scorer import Scorer
from rewards.settings import RewardSettings
from rollout_workers.types import Request, Sample, Sampling

T = TypeVar("T")


@dataclass(frozen=True)
class UnscoredGroups:
    """A group of samples for each prompt, before they are scored."""

    prompts: Sequence[Prompt]
    seeds: list[int]
    groups: Sequence[Sequence[Sample | Episode]]
    greedy: "UnscoredGroups | None" = None  # one further sample for each prompt, for the `greedy` baseline


@dataclass(frozen=True)
class Rollout:
    """A sample with its score."""

    sample: Sample  # for an episode, the tokens of all its turns
    text: str  # for rewards and logs only; it is never encoded again. For an episode, its last turn.
    score: Score
    episode: Episode | None = None

    @property
    def finish_reason(self) -> str:
        return (self.episode or self.sample).finish_reason

    @property
    def longest_turn(self) -> int:
        samples = [turn.sample for turn in self.episode.turns] if self.episode else [self.sample]
        return max((len(sample.token_ids) for sample in samples), default=0)


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    rollouts: list[Rollout]
    stored: StoredGroup | None = None  # if the samples came from a rollout worker
    weights: Mapping[str, float] = field(default_factory=dict)  # of the parts that make up the scores, by their label
    greedy: Rollout | None = None

    @property
    def source(self) -> str:
        return self.prompt.problem.layout.source.title

    @property
    def is_rewarded(self) -> bool:
        """If not, its samples all have a reward of 0, which is not logged, and learn from a teacher alone."""
        return self.prompt.problem.layout.is_rewarded

    def trajectories(self) -> tuple[Trajectory, ...]:
        prompt_ids = np.array(self.prompt.token_ids, np.int32)
        return tuple(
            rollout.episode.trajectory() if rollout.episode else Trajectory.from_sample(prompt_ids, rollout.sample)
            for rollout in self.rollouts
        )


def sample_groups(
    pool: WorkerPool,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    seed_key: tuple[object, ...],
    player: EpisodePlayer | None = None,
) -> UnscoredGroups:
    """A prompt's seed comes from `seed_key` and its index in the list, and never from the worker that samples it."""
    seeds = [derive_seed(*seed_key, index) for index in range(len(prompts))]
    episodes = player.play(prompts, seeds, sampling) if player else {}
    plain = [index for index in range(len(prompts)) if index not in episodes]
    samples = iter(pool.generate([Request(tuple(prompts[i].token_ids), seeds[i]) for i in plain], sampling))
    return UnscoredGroups(prompts, seeds, [episodes.get(index) or next(samples) for index in range(len(prompts))])


@dataclass(frozen=True)
class GroupScorer:
    """Decodes samples, and has the rewards score them."""

    scorer: Scorer
    rewards: Sequence[RewardSettings]
    tokenizer: Any
    stop_token_ids: Collection[int]
    total_steps: int

    @cached_property
    def special_ids(self) -> frozenset[int] | None:
        return special_token_ids(self.tokenizer)

    def score(
        self, samples: UnscoredGroups, steps_done: int, control: Control | None = None, share: Fraction = WHOLE_BATCH
    ) -> list[Group]:
        inputs = [self._inputs(*each) for each in zip(samples.prompts, samples.seeds, samples.groups, strict=True)]
        scores = self.scorer.score(inputs, Progress(steps_done, self.total_steps), share)
        by_label, groups = {reward.title: reward for reward in self.rewards}, []
        for prompt, *members in zip(samples.prompts, samples.groups, inputs, scores, strict=True):
            rollouts, is_rewarded = [], prompt.problem.layout.is_rewarded
            for drawn, seen, score in zip(*members, strict=True):
                if not is_rewarded:
                    score = replace(score, total=0.0)  # and not unscored
                elif control:
                    score = under_control(control, by_label, seen, score)
                sample, episode = (drawn.as_sample(), drawn) if isinstance(drawn, Episode) else (drawn, None)
                rollouts.append(Rollout(sample, seen.completion, score, episode))
            stored = members[0] if isinstance(members[0], StoredGroup) else None
            groups.append(Group(prompt, rollouts, stored, {LABEL: 1.0} if control else self._weights(prompt)))
        if samples.greedy:
            # Its rewards get the seed after the group's last. With the first sample's, a random reward would cancel.
            seeds = [seed + len(group) for seed, group in zip(samples.seeds, samples.groups, strict=True)]
            greedy = self.score(replace(samples.greedy, seeds=seeds), steps_done, control, share)
            groups = [replace(group, greedy=own.rollouts[0]) for group, own in zip(groups, greedy, strict=True)]
        return groups

    def _weights(self, prompt: Prompt) -> dict[str, float]:
        layout = prompt.problem.layout
        weights = {label: each.weight for label, each in self.scorer.settings.items() if label in layout.rewards}
        if layout.environment:
            weights[ENVIRONMENT] = self.scorer.environments[layout.environment].settings.weight
        return weights

    def _inputs(self, prompt: Prompt, seed: int, group: Sequence[Sample | Episode]) -> list[RewardInput]:
        wanted, stops = self.scorer.costly_fields(prompt.problem.layout.rewards), self.stop_token_ids
        last = [each.last_sample() if isinstance(each, Episode) else each for each in group]
        completions = [(sample.token_ids, sample.finished) for sample in last]
        inputs = reward_inputs(prompt, completions, self.tokenizer, stops, seed, wanted, self.special_ids)
        return [
            each.reward_input(seen, self.tokenizer) if isinstance(each, Episode) else seen
            for each, seen in zip(group, inputs, strict=True)
        ]


def group_metrics(groups: Sequence[Group]) -> Metrics:
    """The metrics of the groups' rewards and lengths."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    values: defaultdict[str, list[float | None]] = defaultdict(list)
    for score in (rollout.score for rollout in rollouts):
        for name, value in (score.parts | score.extras).items():
            values[f"reward/{name}"].append(value)
        for label in score.parts:
            values[f"failed/{label}"].append(label in score.failures)
    rewarded = [rollout for group in groups if group.is_rewarded for rollout in group.rollouts]
    totals = [rollout.score.total for rollout in rewarded if rollout.score.total is not None]
    greedy = [group.greedy.score.total for group in groups if group.greedy and group.is_rewarded]
    return {
        **({"reward/mean": _mean(totals), "reward/std": pstdev(totals) if totals else None} if rewarded else {}),
        **{name: _mean(found) for name, found in values.items()},
        **({"greedy/reward": _mean(greedy)} if greedy else {}),
        **({"unscored/fraction": 1 - len(totals) / len(rewarded)} if rewarded else {}),
        "length/mean": fmean(len(rollout.sample.token_ids) for rollout in rollouts),
        "length/max": max(len(rollout.sample.token_ids) for rollout in rollouts),
        "truncated/fraction": fmean(not rollout.sample.finished for rollout in rollouts),
        **episode_metrics([rollout.episode for rollout in rollouts if rollout.episode]),
    }


def metrics_by_source(groups: Sequence[Group], measure: Callable[[list[Group]], Metrics]) -> Metrics:
    """Applies `measure` to the groups of each data source, and names the metrics after that source."""
    return {
        key_in(source, key): value
        for source in dict.fromkeys(group.source for group in groups)
        for key, value in measure([group for group in groups if group.source == source]).items()
    }


def thinned(items: Sequence[T], most: int | None) -> Sequence[T]:
    """Picks evenly, so that sources keep their shares and every evaluation shows the same prompts."""
    if most is None or most >= len(items):
        return items
    return [items[place * len(items) // most] for place in range(most)]


def sample_rows(groups: Sequence[Group], secrets: Secrets, **more: Any) -> Iterator[dict[str, Any]]:
    """The rows of a file in the run's samples/ folder. They are made one at a time, as each holds a list of ids."""
    return (
        {
            "source": group.source,
            "row": group.prompt.problem.number,
            "prompt": group.prompt.problem.content,
            "answer": group.prompt.problem.answer,
            "completion": rollout.text,
            "reward": rollout.score.total,
            "rewards": rollout.score.parts | rollout.score.extras,
            "failures": {label: secrets.scrub(text) for label, text in rollout.score.failures.items()},
            **secrets.reward_texts(rollout.score),
            "length": len(rollout.sample.token_ids),
            "finish_reason": rollout.finish_reason,
            "weights_version": rollout.sample.weights_version,
            **({"version_spans": rollout.sample.version_spans} if rollout.sample.version_spans else {}),
            **(rollout.episode.for_logs(secrets) if rollout.episode else {}),
            **more,
            "completion_ids": rollout.sample.token_ids.tolist(),
        }
        for group in groups
        for rollout in group.rollouts
    )


def _mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
