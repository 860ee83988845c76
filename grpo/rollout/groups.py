"""Prompts to samples to scores, and the figures that describe them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from grpo.data.order import derive_seed
from grpo.data.prompts import Prompt
from grpo.preflight.plan import Plan
from grpo.rollout.pool import Pool
from grpo.rollout.reward_inputs import reward_inputs
from grpo.runs.logs import key_in
from rewards.controls import Control, under_control
from rewards.records import Progress, Score
from rollout_workers.types import Request, Sample, Sampling

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Rollout:
    sample: Sample
    text: str  # for rewards and logs only
    score: Score


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    rollouts: list[Rollout]

    @property
    def source(self) -> str:
        return self.prompt.problem.layout.source.title


def draw(pool: Pool, prompts: Sequence[Prompt], sampling: Sampling, *stream: object) -> list[list[Sample]]:
    """Seeds come from `stream` and a prompt's place in the list, never from the worker that draws it."""
    requests = [Request(tuple(prompt.token_ids), derive_seed(*stream, i)) for i, prompt in enumerate(prompts)]
    return pool.generate(requests, sampling)


def score(
    plan: Plan,
    prompts: Sequence[Prompt],
    samples: list[list[Sample]],
    steps_done: int,
    *stream: object,
    control: Control | None = None,
) -> list[Group]:
    tokenizer, stops = plan.model.tokenizer, plan.sampling.stop_token_ids
    attempts = [
        reward_inputs(prompt, [(s.token_ids, s.finished) for s in group], tokenizer, stops, derive_seed(*stream, i))
        for i, (prompt, group) in enumerate(zip(prompts, samples, strict=True))
    ]
    scores = plan.scorer.score(attempts, Progress(steps_done, plan.config.train.steps))
    if control:
        rewards = {reward.title: reward for reward in plan.config.rewards}
        scores = [
            [under_control(control, rewards, *pair) for pair in zip(*group, strict=True)]
            for group in zip(attempts, scores, strict=True)
        ]
    return [
        Group(prompt, [Rollout(sample, seen.completion, given) for sample, seen, given in zip(*members, strict=True)])
        for prompt, *members in zip(prompts, samples, attempts, scores, strict=True)
    ]


def each_source(groups: Sequence[Group], measure: Callable[[list[Group]], Metrics]) -> Metrics:
    """The figures of each source's groups."""
    return {
        key_in(source, key): value
        for source in dict.fromkeys(group.source for group in groups)
        for key, value in measure([group for group in groups if group.source == source]).items()
    }


def describe(groups: Sequence[Group]) -> Metrics:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    values: defaultdict[str, list[float | None]] = defaultdict(list)
    for group in groups:
        for result in (rollout.score for rollout in group.rollouts):
            for name, value in (result.parts | result.extras).items():
                values[f"reward/{name}"].append(value)
            for label in result.parts:
                values[f"failed/{label}"].append(label in result.failures)
    totals = [rollout.score.total for rollout in rollouts if rollout.score.total is not None]
    return {
        "reward/mean": _mean(totals),
        "reward/std": pstdev(totals) if totals else None,
        **{name: _mean(found) for name, found in values.items()},
        "unscored/fraction": 1 - len(totals) / len(rollouts),
        "length/mean": fmean(len(rollout.sample.token_ids) for rollout in rollouts),
        "length/max": max(len(rollout.sample.token_ids) for rollout in rollouts),
        "truncated/fraction": fmean(not rollout.sample.finished for rollout in rollouts),
    }


def _mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
