"""From prompts to scored groups, and what is logged about them. A group is the k samples for one prompt."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from statistics import fmean, pstdev
from typing import Any, TypeVar

from grpo.data.order import derive_seed
from grpo.data.prompts import Prompt
from grpo.episodes.player import Player
from grpo.episodes.rollout import Rollout, episode_metrics
from grpo.rollout.reward_inputs import reward_inputs
from grpo.rollout.scheduler import Job, Scheduler
from grpo.runs.logs import PICTURES, key_in
from grpo.runs.secrets import Secrets
from grpo.types import Metrics, Trajectory
from rewards.controls import LABEL, RewardControl, under_control
from rewards.failures import WHOLE_BATCH
from rewards.records import ENVIRONMENT, Progress, RewardInput
from rewards.scorer import Scorer
from rollout_workers.types import Sampling

T = TypeVar("T")


@dataclass(eq=False)
class Group:
    """One prompt's rollouts. Their drivers fill in the turns, and then `GroupScorer` the scores."""

    prompt: Prompt
    rollouts: list[Rollout]
    seed: int = 0
    weights: Mapping[str, float] = field(default_factory=dict)  # of the parts that make up the scores, by their label
    greedy: Rollout | None = None  # one further rollout, for the `greedy` baseline

    @property
    def source(self) -> str:
        return self.prompt.problem.layout.source.title

    @property
    def is_rewarded(self) -> bool:
        """If not, its samples all have a reward of 0, which is not logged, and learn from a teacher alone."""
        return self.prompt.problem.layout.is_rewarded

    def trajectories(self) -> tuple[Trajectory, ...]:
        return tuple(Trajectory.from_turns(rollout.turns) for rollout in self.rollouts)


@dataclass(frozen=True)
class Sampler:
    """Has the scheduler draw groups. A group's seed decides its samples, whichever worker draws them."""

    scheduler: Scheduler
    player: Player

    def begin(
        self, prompt: Prompt, seed: int, sampling: Sampling, place: int = 0, urgent: bool = False
    ) -> tuple[Group, Job]:
        rollouts = [Rollout(weights_version=self.scheduler.pool.version) for _ in range(sampling.samples)]
        drivers, blocks = self.player.drivers(prompt, seed, sampling, rollouts), bool(prompt.problem.layout.environment)
        return Group(prompt, rollouts, seed), self.scheduler.submit(drivers, place, blocks, urgent)

    def draw(self, prompts: Sequence[Prompt], sampling: Sampling, seed_key: tuple[object, ...]) -> list[Group]:
        """A group for each prompt, before anything that is being drawn for later steps."""
        begun = [self.begin(each, derive_seed(*seed_key, n), sampling, n, True) for n, each in enumerate(prompts)]
        self.scheduler.finish([job for _, job in begun])
        return [group for group, _ in begun]


@dataclass(frozen=True)
class GroupScorer:
    """Decodes samples, and has the rewards score them."""

    scorer: Scorer
    tokenizer: Any
    stop_token_ids: Collection[int]
    total_steps: int

    def score(
        self,
        groups: Sequence[Group],
        steps_done: int,
        control: RewardControl | None = None,
        share: Fraction = WHOLE_BATCH,
    ) -> None:
        inputs = list(map(self._inputs, groups))
        scores = self.scorer.score(inputs, Progress(steps_done, self.total_steps), share)
        for group, shown, found in zip(groups, inputs, scores, strict=True):
            group.weights = {LABEL: 1.0} if control else self._weights(group.prompt)
            for rollout, seen, score in zip(group.rollouts, shown, found, strict=True):
                if not group.is_rewarded:
                    score = replace(score, total=0.0)  # and not unscored
                elif control:
                    score = under_control(control, self.scorer.settings, seen, score)
                rollout.text, rollout.score = seen.completion, score
        # A greedy rollout gets the seed after its group's last. With the first one's, a random reward would cancel.
        if greedy := [
            Group(each.prompt, [each.greedy], each.seed + len(each.rollouts)) for each in groups if each.greedy
        ]:
            self.score(greedy, steps_done, control, share)

    def _weights(self, prompt: Prompt) -> dict[str, float]:
        layout = prompt.problem.layout
        weights = {label: each.weight for label, each in self.scorer.settings.items() if label in layout.rewards}
        if layout.environment:
            weights[ENVIRONMENT] = layout.environment.settings.weight
        return weights

    def _inputs(self, group: Group) -> list[RewardInput]:
        layout, last = group.prompt.problem.layout, [rollout.last_turn for rollout in group.rollouts]
        wanted, stops = self.scorer.costly_fields(layout.rewards), self.stop_token_ids
        inputs = reward_inputs(group.prompt, last, self.tokenizer, stops, group.seed, wanted)
        pairs = zip(group.rollouts, inputs, strict=True)
        key = layout.environment.key if layout.environment else None
        inputs = [rollout.reward_input(seen, self.tokenizer, key, wanted) for rollout, seen in pairs]
        if not (own := group.prompt.problem.original):
            return inputs
        # A reward that looked at the control's images would pay the model for looking at them too.
        swapped = dict(zip((each.digest for each in group.prompt.problem.shown), own.shown, strict=True))
        return [
            replace(seen, columns=own.columns, images=[swapped.get(each.digest, each) for each in seen.images])
            for seen in inputs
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
        "length/mean": fmean(sum(rollout.lengths) for rollout in rollouts),
        "length/max": max(sum(rollout.lengths) for rollout in rollouts),
        "truncated/fraction": fmean(rollout.finish_reason != "stop" for rollout in rollouts),
        **episode_metrics(rollouts),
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
            "completion": rollout.text_for_logs(secrets),
            "reward": rollout.score.total,
            "rewards": rollout.score.parts | rollout.score.extras,
            "failures": {label: secrets.scrub(text) for label, text in rollout.score.failures.items()},
            **secrets.reward_texts(rollout.score),
            "length": sum(rollout.lengths),
            "finish_reason": rollout.finish_reason,
            "weights_version": rollout.weights_version,
            **({"version_spans": rollout.version_spans} if rollout.version_spans else {}),
            **rollout.for_logs(secrets),
            **(
                {PICTURES: list(known.values())} if (known := rollout.pictures or group.prompt.problem.pictures) else {}
            ),
            **more,
            "completion_ids": rollout.token_ids.tolist(),
        }
        for group in groups
        for rollout in group.rollouts
    )


def _mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
