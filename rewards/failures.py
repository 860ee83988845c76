"""What becomes of a reward's failures: they are shown once, given a score, and may stop the run."""

import logging
from collections.abc import Iterable, Sequence

from rewards.records import Outcome, RewardError, RewardInput
from rewards.settings import RewardSettings

logger = logging.getLogger("grpo.rewards")

PATIENCE = 3  # batches
FAILED_PROMPTS = 10  # in a row, so that a large evaluation need not time out to its end
# A completion can bring these about on purpose, so they never leave it unscored.
EVASIVE = ("timeout", "memory", "crash")


def explain(settings: RewardSettings, outcome: Outcome) -> str:
    """One line."""
    last = outcome.detail.rpartition("\n")[2][:300]
    return {
        "exception": f"raised {last}",
        "value": f"gave no score. {last}",
        "timeout": f"timed out: {last}" if last else f"timed out after {settings.timeout:g} s (its `timeout`)",
        "memory": f"ran out of memory at {settings.memory_gib:g} GiB (its `memory_gib`)",
        "crash": f"crashed. {last}",
    }[str(outcome.failure)]


def stand_in(settings: RewardSettings, failed: Outcome, batch: Iterable[Outcome]) -> float | None:
    """The value that a failed sample gets. By default it gains nothing over any sample of its batch."""
    if not isinstance(settings.on_failure, str):
        return settings.on_failure
    if settings.on_failure == "unscored" and failed.failure not in EVASIVE:
        return None
    return worst(settings, batch)


def worst(settings: RewardSettings, batch: Iterable[Outcome]) -> float:
    values = [0.0, *(outcome.value for outcome in batch if outcome.value is not None)]
    return max(values) if settings.weight < 0 else min(values)


class Watch:
    """Follows one reward's outcomes. Unless it is `patient`, it raises RewardError when the run should stop."""

    def __init__(self, settings: RewardSettings, patient: bool) -> None:
        self.settings, self.patient = settings, patient
        self.shown: set[str] = set()
        self.latest = ""
        self.has_worked = False
        self.bad_batches = self.bad_prompts = 0

    def group(self, attempts: Sequence[RewardInput], outcomes: Sequence[Outcome]) -> None:
        for attempt, outcome in zip(attempts, outcomes, strict=True):
            if outcome.failure:
                self._show(attempt, outcome)
        if outcomes:
            worked = not all(outcome.failure for outcome in outcomes)
            self.has_worked, self.bad_prompts = self.has_worked or worked, 0 if worked else self.bad_prompts + 1
        if self.bad_prompts >= FAILED_PROMPTS:
            self._stop(f"every sample of {FAILED_PROMPTS} prompts in a row")

    def batch(self, outcomes: Sequence[Outcome]) -> None:
        if not outcomes:
            return
        rate = sum(bool(outcome.failure) for outcome in outcomes) / len(outcomes)
        self.bad_batches = self.bad_batches + 1 if rate > self.settings.max_failure_rate else 0
        if self.bad_batches >= PATIENCE:
            self._stop(f"over {self.settings.max_failure_rate:.0%} of the samples of {PATIENCE} batches in a row")
        if not self.has_worked and len(outcomes) > 1:
            self._stop(f"all {len(outcomes)} samples so far")

    def _show(self, attempt: RewardInput, outcome: Outcome) -> None:
        trace = [outcome.detail] if outcome.detail.startswith("Traceback") else []
        sample = [f"{name}: {_cut(repr(getattr(attempt, name)))}" for name in ("prompt", "answer", "completion")]
        headline = f"the reward {self.settings.title} {explain(self.settings, outcome)}"
        self.latest = "\n".join([headline, *trace, f"sample: {attempt.origin}", *sample])
        if self.settings.on_failure == "stop" and not self.patient:
            raise RewardError(f"on_failure is stop, and {self.latest}")
        # An exception is new if it is raised at a new place, whatever its message quotes of the sample.
        places = [line for line in outcome.detail.splitlines() if line.startswith("  File ")]
        kind = f"{outcome.failure} {places[-1:]}"
        if kind not in self.shown:
            self.shown.add(kind)
            logger.warning(f"{self.latest}\nFurther failures of this kind are only counted.")

    def _stop(self, extent: str) -> None:
        if not self.patient and self.settings.max_failure_rate < 1:
            raise RewardError(
                f"The reward {self.settings.title} keeps failing: on {extent}. Mend it, or set its max_failure_rate "
                f"to 1 to go on regardless. Most recently, {self.latest}"
            )


def _cut(text: str) -> str:
    return text if len(text) <= 1000 else f"{text[:500]} … {text[-500:]}"
