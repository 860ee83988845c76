"""What happens when a reward or an environment fails: the value that the sample gets, and when the run stops."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import islice

from rewards.records import (
    Outcome,
    RewardError,
    RewardInput,
    Score,
)
from rewards.settings import PartSettings, RewardSettings

logger = logging.getLogger("grpo")

Groups = Sequence[Sequence[RewardInput]]  # a group is the samples of one prompt
WHOLE_BATCH = Fraction(1)
MAX_FAILED_BATCHES = 3  # in a row
MAX_FAILED_PROMPTS = 10  # in a row, so that a large evaluation need not time out to its end
# A completion can cause these failures on purpose to dodge a low score, so they never leave it unscored.
EXPLOITABLE_FAILURES = ("timeout", "memory", "crash")
FULL_PENALTY = 1.0  # of a reward with a negative weight, unless a sample shows that it goes higher


class FailureMonitor:
    """Logs each kind of one part's failures once, and raises RewardError when the run should stop."""

    def __init__(self, settings: PartSettings, keep_going: bool, scrub: Callable[[str], str]) -> None:
        self.settings, self.keep_going, self.scrub = settings, keep_going, scrub
        self.name = f"reward {settings.title}" if isinstance(settings, RewardSettings) else "environment"
        self.logged_kinds: set[str] = set()
        self.latest = ""
        self.has_worked = False
        self.failed_batches = self.failed_prompts = 0  # in a row
        self.batch, self.batch_share = list[Outcome](), Fraction(0)  # what has come so far of the current batch
        self.last_batch = list[Outcome]()  # the last one that came in parts

    def record_group(self, samples: Sequence[RewardInput], outcomes: Sequence[Outcome]) -> None:
        for sample, outcome in zip(samples, outcomes, strict=True):
            if outcome.failure:
                self._log(sample, outcome)
        if any(not outcome.failure for outcome in outcomes):
            self.has_worked, self.failed_prompts = True, 0
        elif outcomes:
            self.failed_prompts += 1
        if self.failed_prompts >= MAX_FAILED_PROMPTS:
            self._stop(f"every sample of {MAX_FAILED_PROMPTS} prompts in a row")

    def record_batch(self, outcomes: Sequence[Outcome], share: Fraction) -> None:
        """A batch that comes in parts is judged once it is whole, so that a few bad groups do not stop the run."""
        self.batch += outcomes
        self.batch_share += share
        if self.batch_share < WHOLE_BATCH:
            return
        outcomes, self.batch, self.batch_share = self.batch, [], Fraction(0)
        if share < WHOLE_BATCH:
            self.last_batch = outcomes
        if not outcomes:
            return
        rate = sum(bool(outcome.failure) for outcome in outcomes) / len(outcomes)
        limit = self.settings.max_failure_rate
        self.failed_batches = self.failed_batches + 1 if rate > limit else 0
        if self.failed_batches >= MAX_FAILED_BATCHES:
            self._stop(f"over {limit:.0%} of the samples of {MAX_FAILED_BATCHES} batches in a row")
        if not self.has_worked and len(outcomes) > 1:
            self._stop(f"all {len(outcomes)} samples so far")

    def peers(self, share: Fraction) -> list[Outcome]:
        """What else counts towards the worst score. In a few groups alone, a sample could dodge a penalty unseen."""
        return [*self.last_batch, *self.batch] if share < WHOLE_BATCH else []

    def _log(self, sample: RewardInput, outcome: Outcome) -> None:
        trace = [outcome.detail] if outcome.detail.startswith("Traceback") else []
        shown = {name: self.scrub(repr(getattr(sample, name))) for name in ("prompt", "answer", "completion")}
        fields = [f"{name}: {_shorten(text)}" for name, text in shown.items()]
        headline = f"the {self.name} {_describe_failure(self.settings, outcome)}"
        self.latest = "\n".join([headline, *trace, f"sample: {sample.origin}", *fields])
        if self.settings.on_failure == "stop" and not self.keep_going:
            raise RewardError(f"on_failure is stop, and {self.latest}")
        # An exception is new if it is raised at a new place, whatever its message quotes of the sample.
        places = [line for line in outcome.detail.splitlines() if line.startswith("  File ")]
        kind = f"{outcome.failure} {places[-1:]}"
        if kind not in self.logged_kinds:
            self.logged_kinds.add(kind)
            logger.warning(f"{self.latest}\nFurther failures of this kind are only counted.")

    def _stop(self, extent: str) -> None:
        if not self.keep_going and self.settings.max_failure_rate < 1:
            raise RewardError(
                f"The {self.name} keeps failing: on {extent}. Mend it, or set its max_failure_rate "
                f"to 1 to go on regardless. Most recently, {self.latest}"
            )


def collect(
    monitor: FailureMonitor, groups: Groups, pending: Iterator[Outcome], share: Fraction = WHOLE_BATCH
) -> list[Outcome]:
    """Waits for one part group by group, so that a run can stop before a failing batch has ended."""
    batch: list[Outcome] = []
    for group in groups:
        found = islice(pending, len(group))
        outcomes = [replace(each, detail=monitor.scrub(each.detail)) if each.failure else each for each in found]
        monitor.record_group(group, outcomes)
        batch += outcomes
    monitor.record_batch(batch, share)
    return batch


def with_fallbacks(settings: PartSettings, batch: list[Outcome], peers: Sequence[Outcome] = ()) -> list[Outcome]:
    """The batch, in which each failed sample has the value that `on_failure` gives it, and its cause in one line."""
    worst = worst_value(settings, [*batch, *peers])
    if settings.weight < 0:  # no sample may have earned the penalty, and breaking it must not be the cheaper way
        worst = max(worst, FULL_PENALTY)

    def fallback(failed: Outcome) -> Outcome:
        value: float | None = worst
        if not isinstance(settings.on_failure, str):
            value = settings.on_failure
        elif failed.excused or (settings.on_failure == "unscored" and failed.failure not in EXPLOITABLE_FAILURES):
            value = None
        return Outcome(
            value, failure=failed.failure, detail=_describe_failure(settings, failed), excused=failed.excused
        )

    if any(outcome.value is not None for outcome in (*batch, *peers)):  # or running into a bound could dodge a cost
        batch = [replace(outcome, value=worst) if outcome.unfinished else outcome for outcome in batch]
    return [fallback(outcome) if outcome.failure else outcome for outcome in batch]


def worst_value(settings: PartSettings, batch: Iterable[Outcome]) -> float:
    """A value that gains nothing over 0 or over any sample of the batch."""
    values = [0.0, *(outcome.value for outcome in batch if outcome.value is not None)]
    return max(values) if settings.weight < 0 else min(values)


def with_failed_last(samples: Sequence[RewardInput], scores: Sequence[Score]) -> list[Score]:
    """The worst value of one part may leave a good total, so a failed sample gets the worst total too.

    That is 0, or the lowest among the batch's samples that have the same rewards, and so the same scale.
    """
    scales, lowest = [(sample.rewards, sample.environment_key) for sample in samples], dict[object, float]()
    for scale, score in zip(scales, scores, strict=True):
        lowest[scale] = min(lowest.get(scale, 0.0), score.total or 0.0)
    return [
        replace(score, total=lowest[scale]) if score.ranks_last else score
        for scale, score in zip(scales, scores, strict=True)
    ]


def _describe_failure(settings: PartSettings, outcome: Outcome) -> str:
    last = outcome.detail.rpartition("\n")[2][:300]
    return {
        "exception": f"raised {last}",
        "value": f"gave no score. {last}",
        "timeout": f"timed out: {last}" if last else f"timed out after {settings.timeout:g} s (its `timeout`)",
        "memory": f"ran out of memory at {settings.memory_gib:g} GiB (its `memory_gib`)",
        "crash": f"crashed. {last}",
    }[str(outcome.failure)]


def _shorten(text: str) -> str:
    return text if len(text) <= 1000 else f"{text[:500]} … {text[-500:]}"
