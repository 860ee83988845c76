"""Scores samples with the weighted sum of a config's rewards."""

import contextlib
import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain, islice
from typing import Any, Self

from rewards.environments.settings import EnvironmentSettings
from rewards.failures import (
    WHOLE_BATCH,
    FailureMonitor,
    Groups,
    collect,
    with_failed_last,
    with_fallbacks,
    worst_value,
)
from rewards.records import (
    ENVIRONMENT,
    FIELDS,
    Outcome,
    Progress,
    RewardInput,
    RewardSetupError,
    Score,
    Signature,
    find_column,
)
from rewards.runner import RewardRunner
from rewards.settings import PartSettings, RewardSettings


class Scorer:
    """All the rewards of a config, as a context manager. They load in the background, each in processes of its own.

    A reward that keeps failing raises RewardError, unless `keep_going` is set. What an episode's
    environment gave is one more part of the sum, under the same rules for failures. `scrub` takes
    secrets out of the messages that quote the user's code or a server.
    """

    def __init__(
        self,
        settings: Sequence[RewardSettings],
        keep_going: bool = False,
        environments: Mapping[str, EnvironmentSettings] = {},
        scrub: Callable[[str], str] = str,
    ) -> None:
        self.settings, self._environments = {reward.title: reward for reward in settings}, environments
        self._monitors = {label: FailureMonitor(each, keep_going, scrub) for label, each in self.settings.items()}
        self._environment_monitors = {key: FailureMonitor(e, keep_going, scrub) for key, e in environments.items()}
        self._lock = threading.Lock()
        with contextlib.ExitStack() as stack:
            runners = (contextlib.closing(RewardRunner(each, bool(environments), scrub)) for each in settings)
            self._runners = {runner.settings.title: runner for runner in map(stack.enter_context, runners)}
            self._closing = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def score(self, groups: Groups, progress: Progress, share: Fraction = WHOLE_BATCH) -> list[list[Score]]:
        """The score of each sample, in the shape of `groups`, which are that share of a batch. Threads take turns."""
        with self._lock:
            return self._score(groups, progress, share)

    def _score(self, groups: Groups, progress: Progress, share: Fraction) -> list[list[Score]]:
        sent = {label: [[s for s in group if self._is_sent(label, s)] for group in groups] for label in self.settings}
        # Every reward is started before any is waited for.
        pending = {label: runner.score(sent[label], progress) for label, runner in self._runners.items()}
        episodes = {key: iter(self._episode_outcomes(key, groups, share)) for key in self._environments}
        batches = {label: collect(self._monitors[label], sent[label], pending[label], share) for label in self.settings}
        peers = {label: self._monitors[label].peers(share) for label in self.settings}
        scored = {label: with_fallbacks(self.settings[label], batch, peers[label]) for label, batch in batches.items()}
        outcomes = {label: iter(batch) for label, batch in scored.items()}
        # A lost episode is the worst in every part, so that it cannot outscore a sound one.
        lost, unfinished = (
            {label: Outcome(worst_value(self.settings[label], batch + peers[label])) for label, batch in each.items()}
            for each in (scored, batches)
        )

        # A sample that is not sent shares the outage of the last that was, or pass@k would keep only such failures.
        is_out = {label: bool(batch) and batch[0].excused for label, batch in batches.items()}

        def next_outcome(label: str, sample: RewardInput) -> Outcome:
            if self._is_sent(label, sample):
                is_out[label] = (outcome := next(outcomes[label])).excused
                return outcome
            if sample.episode and sample.episode.excused:
                return Outcome(excused=True)
            return replace((lost if sample.lost else unfinished)[label], excused=is_out[label])

        def next_score(sample: RewardInput) -> Score:
            parts = {label: next_outcome(label, sample) for label in self.settings if label in sample.rewards}
            settings: dict[str, PartSettings] = {label: self.settings[label] for label in parts}
            if sample.episode is not None:
                key = str(sample.environment_key)
                parts[ENVIRONMENT], settings[ENVIRONMENT] = next(episodes[key]), self._environments[key]
            return _weighted_sum(parts, settings)

        samples = list(chain.from_iterable(groups))
        scores = iter(with_failed_last(samples, list(map(next_score, samples))))
        return [list(islice(scores, len(group))) for group in groups]

    def signatures(self, labels: Collection[str] | None = None) -> dict[str, Signature]:
        """What those rewards, or all of them, ask for. It waits until they have loaded."""
        return {label: r.signature for label, r in self._runners.items() if labels is None or label in labels}

    def costly_fields(self, labels: Collection[str]) -> set[str]:
        """Those of `COSTLY_FIELDS` that any of those rewards reads."""
        names = {name for signature in self.signatures(labels).values() for name in signature.costly}
        return names if self._has_factory else names - {"environment"}

    def check_columns(self, labels: Collection[str], columns: Collection[str], source: str) -> None:
        """Refuses a reward that asks for something that this data cannot give it."""
        for label, signature in self.signatures(labels).items():
            given = {*FIELDS, "messages"} if signature.form == "sample" else {*FIELDS}
            if self._has_factory and "environment" in signature.costly:
                given.add("environments" if signature.form == "trl" else "environment")
            for name in signature.needs:
                if name not in given and not find_column(name, columns):
                    own = FIELDS if signature.form == "sample" else ()
                    raise RewardSetupError(
                        f"The reward {label} (called in {signature.form} form) asks for {name!r}, which {source} does "
                        f"not have. Its parameters may be: {', '.join(dict.fromkeys([*own, *columns]))}, and the "
                        "keys of its `settings`"
                    )

    def unreadable(self, labels: Collection[str], rows: Sequence[tuple[Any, Mapping[str, Any], Any]]) -> dict[int, str]:
        """Finds the rows in which one of those rewards has no gold that it can use.

        Each row is an answer, its columns and its prompt. The result maps its index to the name of the faulty field.
        """
        found: dict[int, str] = {}
        for label, signature in self.signatures(labels).items():
            if "answer" in signature.needs:
                found |= {i: "answer" for i, (answer, *_) in enumerate(rows) if answer is None}
            if name := signature.gold:
                golds = [
                    answer if name == "answer" else row.get(find_column(name, row) or "") for answer, row, _ in rows
                ]
                if "all_columns" in signature.wants:  # such a reward judges the whole row
                    golds = [(prompt, dict(row)) for _, row, prompt in rows]
                found |= {i: name for i, fine in enumerate(self._runners[label].readable(golds)) if not fine}
        return dict(sorted(found.items()))

    def gold_advice(self, labels: Collection[str]) -> str:
        """What those rewards advise about golds that they cannot read. It is empty if none has anything to say."""
        advice = (signature.gold_advice for signature in self.signatures(labels).values())
        return " ".join(dict.fromkeys(filter(None, advice)))

    @property
    def _has_factory(self) -> bool:
        """Whether there is an environment's object for a reward to look at, which tools alone do not have."""
        return any(environment.factory is not None for environment in self._environments.values())

    def _is_sent(self, label: str, sample: RewardInput) -> bool:
        is_complete = sample.finished or not self.settings[label].require_finished
        return label in sample.rewards and is_complete and not sample.lost

    def _episode_outcomes(self, key: str, groups: Groups, share: Fraction) -> list[Outcome]:
        """What one environment gave its episodes, with `on_failure` applied to those that were lost."""
        played = [[s for s in group if s.episode and s.environment_key == key] for group in groups]
        outcomes = (sample.episode for group in played for sample in group if sample.episode)
        monitor = self._environment_monitors[key]
        return with_fallbacks(monitor.settings, collect(monitor, played, outcomes, share), monitor.peers(share))


def _weighted_sum(outcomes: dict[str, Outcome], settings: dict[str, PartSettings]) -> Score:
    counted = [(settings[label], outcome) for label, outcome in outcomes.items() if settings[label].weight]
    weighted = [part.weight * outcome.value for part, outcome in counted if outcome.value is not None]
    left_unscored = any(outcome.failure and outcome.value is None for _, outcome in counted)
    charged = [
        part for part, outcome in counted if outcome.failure and outcome.value is not None and not outcome.excused
    ]
    return Score(
        total=math.fsum(weighted) if weighted and (charged or not left_unscored) else None,
        parts={label: outcome.value for label, outcome in outcomes.items()},
        extras={f"{label}/{name}": v for label, outcome in outcomes.items() for name, v in outcome.extras.items()},
        failures={label: outcome.detail for label, outcome in outcomes.items() if outcome.failure},
        texts={f"{label}/{name}": t for label, outcome in outcomes.items() for name, t in outcome.texts.items()},
        excused=frozenset(label for label, outcome in outcomes.items() if outcome.excused),
        ranks_last=any(isinstance(part.on_failure, str) for part in charged),  # a number is the user's own price
    )
