"""Scores samples with the weighted sum of a config's rewards, and decides what happens when a reward fails."""

import contextlib
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, Self

from rewards.environments.pool import Environment
from rewards.environments.settings import EnvironmentSettings
from rewards.pool import ProcessLostError, ProcessPool
from rewards.records import (
    ENVIRONMENT,
    FIELDS,
    Outcome,
    Progress,
    RewardError,
    RewardInput,
    RewardSetupError,
    Score,
    Signature,
    as_list,
    find_column,
)
from rewards.settings import RewardSettings

logger = logging.getLogger("grpo")

Groups = Sequence[Sequence[RewardInput]]  # a group is the samples of one prompt
PartSettings = RewardSettings | EnvironmentSettings  # of one part of the weighted sum

GOLDS_PER_CALL = 64
MAX_FAILED_BATCHES = 3  # in a row
MAX_FAILED_PROMPTS = 10  # in a row, so that a large evaluation need not time out to its end
# A completion can cause these failures on purpose to dodge a low score, so they never leave it unscored.
EXPLOITABLE_FAILURES = ("timeout", "memory", "crash")


class Scorer:
    """All the rewards of a config, as a context manager. They load in the background, each in processes of its own.

    A reward that keeps failing raises RewardError, unless `keep_going` is set. The scorer also holds the
    environments, as what they give is one more part of the sum, under the same rules for failures.
    """

    def __init__(
        self,
        settings: Sequence[RewardSettings],
        keep_going: bool = False,
        environments: Mapping[str, EnvironmentSettings] = {},
    ) -> None:
        self.settings = {reward.title: reward for reward in settings}
        if environments and ENVIRONMENT in self.settings:
            raise RewardSetupError(
                f"The label {ENVIRONMENT} is that of the environment's reward. Give the reward another `label`."
            )
        self._environment_monitors = {key: FailureMonitor(each, keep_going) for key, each in environments.items()}
        self._monitors = {reward.title: FailureMonitor(reward, keep_going) for reward in settings}
        self._runners: dict[str, RewardRunner] = {}
        with contextlib.ExitStack() as stack:
            for reward in settings:
                pool = stack.enter_context(contextlib.closing(ProcessPool(reward, bool(environments))))
                self._runners[reward.title] = RewardRunner(pool)
            self.environments = {key: stack.enter_context(Environment(each)) for key, each in environments.items()}
            self._closing = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def score(self, groups: Groups, progress: Progress) -> list[list[Score]]:
        """The score of each sample, in the shape of `groups`."""
        sent = {label: [[s for s in group if self._is_sent(label, s)] for group in groups] for label in self.settings}
        # Every reward is started before any is waited for.
        pending = {label: runner.score(sent[label], progress) for label, runner in self._runners.items()}
        episodes = {key: iter(self._episode_outcomes(key, groups)) for key in self.environments}
        batches = {label: _collect(self._monitors[label], sent[label], pending[label]) for label in self.settings}
        scored = {label: _with_fallbacks(self.settings[label], batch) for label, batch in batches.items()}
        outcomes = {label: iter(batch) for label, batch in scored.items()}
        # A lost episode is the worst in every part, so that it cannot outscore a sound one.
        lost = {label: Outcome(_worst(self.settings[label], batch)) for label, batch in scored.items()}
        unfinished = {label: Outcome(_worst(self.settings[label], batch)) for label, batch in batches.items()}

        def next_score(sample: RewardInput) -> Score:
            unsent = lost if sample.lost else unfinished
            parts = {
                label: next(outcomes[label]) if self._is_sent(label, sample) else unsent[label]
                for label in self.settings
                if label in sample.rewards
            }
            weights = {label: self.settings[label].weight for label in parts}
            if sample.episode is not None:
                key = str(sample.environment_key)
                parts[ENVIRONMENT], weights[ENVIRONMENT] = next(episodes[key]), self.environments[key].settings.weight
            return _weighted_sum(parts, weights)

        return [[next_score(sample) for sample in group] for group in groups]

    def signatures(self, labels: Collection[str] | None = None) -> dict[str, Signature]:
        """What those rewards, or all of them, ask for. It waits until they have loaded."""
        return {label: r.pool.signature for label, r in self._runners.items() if labels is None or label in labels}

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

    def unreadable(self, labels: Collection[str], rows: Sequence[tuple[Any, Mapping[str, Any]]]) -> dict[int, str]:
        """Finds the rows in which one of those rewards has no gold that it can use.

        Each row is an answer and its columns. The result maps a row's index to the name of its faulty field.
        """
        found: dict[int, str] = {}
        for label, signature in self.signatures(labels).items():
            if "answer" in signature.needs:
                found |= {i: "answer" for i, (answer, _) in enumerate(rows) if answer is None}
            if name := signature.gold:
                golds = [answer if name == "answer" else row.get(find_column(name, row) or "") for answer, row in rows]
                found |= {i: name for i, fine in enumerate(self._runners[label].readable(golds)) if not fine}
        return dict(sorted(found.items()))

    def gold_advice(self, labels: Collection[str]) -> str:
        """What those rewards advise about golds that they cannot read. It is empty if none has anything to say."""
        advice = (signature.gold_advice for signature in self.signatures(labels).values())
        return " ".join(dict.fromkeys(filter(None, advice)))

    @property
    def _has_factory(self) -> bool:
        """Whether there is an environment's object for a reward to look at, which tools alone do not have."""
        return any(environment.settings.factory is not None for environment in self.environments.values())

    def _is_sent(self, label: str, sample: RewardInput) -> bool:
        is_complete = sample.finished or not self.settings[label].require_finished
        return label in sample.rewards and is_complete and not sample.lost

    def _episode_outcomes(self, key: str, groups: Groups) -> list[Outcome]:
        """What one environment gave its episodes, with `on_failure` applied to those that were lost."""
        played = [[s for s in group if s.episode and s.environment_key == key] for group in groups]
        outcomes = (sample.episode for group in played for sample in group if sample.episode)
        monitor = self._environment_monitors[key]
        return _with_fallbacks(monitor.settings, _collect(monitor, played, outcomes))


class RewardRunner:
    """Divides one reward's samples into calls to its processes, and traces a failed call to the sample at fault."""

    def __init__(self, pool: ProcessPool) -> None:
        self.pool, self.settings = pool, pool.settings
        self._warned_of_splitting = False

    def score(self, groups: Groups, progress: Progress) -> Iterator[Outcome]:
        """Starts on all the samples at once, and yields their outcomes in order."""
        calls: list[list[Sequence[RewardInput]]] = []
        if not self.pool.signature.takes_many:
            calls = [[[sample]] for group in groups for sample in group]
        else:
            for group in filter(None, groups):
                if not calls or sum(map(len, calls[-1])) + len(group) > self.settings.batch_size:
                    calls.append([])
                calls[-1].append(group)
        return chain.from_iterable(self.pool.threads.map(lambda call: self._call_or_split(call, progress), calls))

    def readable(self, golds: Sequence[Any]) -> list[bool]:
        """Whether the reward can use each gold. One that hangs or crashes the check is unreadable."""

        def check(chunk: Sequence[Any]) -> list[bool]:
            try:
                return [bool(outcome.value) for outcome in self.pool.call("readable", chunk, Progress())]
            except ProcessLostError:
                if len(chunk) == 1:
                    return [False]
                return [verdict for gold in chunk for verdict in check([gold])]

        chunks = (golds[start : start + GOLDS_PER_CALL] for start in range(0, len(golds), GOLDS_PER_CALL))
        return list(chain.from_iterable(self.pool.threads.map(check, chunks)))

    def _call_or_split(self, groups: Groups, progress: Progress) -> list[Outcome]:
        """A call that fails as a whole is repeated by group, then by sample, so that a fault costs only one sample."""
        samples = [sample for group in groups for sample in group]
        whole = self._call(samples, progress)
        if not isinstance(whole, Outcome):
            return whole
        if len(groups) > 1:
            outcomes = [outcome for group in groups for outcome in self._call_or_split([group], progress)]
        else:
            outcomes = [self._call_or_split([[sample]], progress)[0] for sample in samples]
            scored = [i for i, outcome in enumerate(outcomes) if not outcome.failure]
            # A batch reward may compare a group's samples, so the rest of the group is scored together again.
            if self.pool.signature.batched and 1 < len(scored) < len(samples):
                again = self._call([samples[i] for i in scored], progress)
                if not isinstance(again, Outcome):
                    for i, outcome in zip(scored, again, strict=True):
                        outcomes[i] = outcome
        if not any(outcome.failure for outcome in outcomes) and not self._warned_of_splitting:
            self._warned_of_splitting = True
            logger.warning(
                f"the reward {self.settings.title} failed ({whole.failure}) on {len(samples)} samples at once, and "
                f"scored them in smaller calls. Mend it, lower its batch_size or raise its limits. {whole.detail}"
            )
        return outcomes

    def _call(self, samples: Sequence[RewardInput], progress: Progress) -> list[Outcome] | Outcome:
        """Each sample's outcome, or a single outcome if a call with several samples failed as a whole."""
        try:
            outcomes = self.pool.call("score", [self._message(sample) for sample in samples], progress)
        except ProcessLostError as lost:
            return lost.outcome if len(samples) > 1 else [lost.outcome]
        failed_as_one = self.pool.signature.batched and len(samples) > 1 and all(o.failure for o in outcomes)
        return outcomes[0] if failed_as_one else outcomes

    def _message(self, sample: RewardInput) -> dict[str, Any]:
        """The sample's fields, without the large ones and the columns that the reward does not ask for."""
        signature = self.pool.signature
        ids = tuple(as_list(sample.completion_ids)) if "completion_ids" in signature.costly else ()
        fields = vars(sample) | {"completion_ids": ids, "episode": None}
        if "environment" not in signature.costly:
            fields["environment"] = None
        if not (signature.wants_all or signature.form == "trl" or "messages" in signature.wants):
            fields["messages"] = None
        if signature.wants_all:
            return fields
        wanted = filter(None, (find_column(name, sample.columns) for name in signature.wants))
        return fields | {"columns": {name: sample.columns[name] for name in wanted}}


class FailureMonitor:
    """Logs each kind of one part's failures once, and raises RewardError when the run should stop."""

    def __init__(self, settings: PartSettings, keep_going: bool) -> None:
        self.settings, self.keep_going = settings, keep_going
        self.name = f"reward {settings.title}" if isinstance(settings, RewardSettings) else "environment"
        self.logged_kinds: set[str] = set()
        self.latest = ""
        self.has_worked = False
        self.failed_batches = self.failed_prompts = 0  # in a row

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

    def record_batch(self, outcomes: Sequence[Outcome]) -> None:
        if not outcomes:
            return
        rate = sum(bool(outcome.failure) for outcome in outcomes) / len(outcomes)
        limit = self.settings.max_failure_rate
        self.failed_batches = self.failed_batches + 1 if rate > limit else 0
        if self.failed_batches >= MAX_FAILED_BATCHES:
            self._stop(f"over {limit:.0%} of the samples of {MAX_FAILED_BATCHES} batches in a row")
        if not self.has_worked and len(outcomes) > 1:
            self._stop(f"all {len(outcomes)} samples so far")

    def _log(self, sample: RewardInput, outcome: Outcome) -> None:
        trace = [outcome.detail] if outcome.detail.startswith("Traceback") else []
        fields = [f"{name}: {_shorten(repr(getattr(sample, name)))}" for name in ("prompt", "answer", "completion")]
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


def _collect(monitor: FailureMonitor, groups: Groups, pending: Iterator[Outcome]) -> list[Outcome]:
    """Waits for one part group by group, so that a run can stop before a failing batch has ended."""
    batch: list[Outcome] = []
    for group in groups:
        outcomes = list(islice(pending, len(group)))
        monitor.record_group(group, outcomes)
        batch += outcomes
    monitor.record_batch(batch)
    return batch


def _weighted_sum(outcomes: dict[str, Outcome], weights: dict[str, float]) -> Score:
    counted = [(weight, outcome) for label, outcome in outcomes.items() if (weight := weights[label])]
    weighted = [weight * outcome.value for weight, outcome in counted if outcome.value is not None]
    left_unscored = any(outcome.failure and outcome.value is None for _, outcome in counted)
    exploitable = any(outcome.failure in EXPLOITABLE_FAILURES for _, outcome in counted)
    return Score(
        total=math.fsum(weighted) if weighted and (exploitable or not left_unscored) else None,
        parts={label: outcome.value for label, outcome in outcomes.items()},
        extras={f"{label}/{name}": v for label, outcome in outcomes.items() for name, v in outcome.extras.items()},
        failures={label: outcome.detail for label, outcome in outcomes.items() if outcome.failure},
        texts={f"{label}/{name}": t for label, outcome in outcomes.items() for name, t in outcome.texts.items()},
    )


def _with_fallbacks(settings: PartSettings, batch: list[Outcome]) -> list[Outcome]:
    """The batch, in which each failed sample has the value that `on_failure` gives it, and its cause in one line."""
    worst = _worst(settings, batch)

    def fallback(failed: Outcome) -> Outcome:
        value: float | None = worst
        if not isinstance(settings.on_failure, str):
            value = settings.on_failure
        elif settings.on_failure == "unscored" and failed.failure not in EXPLOITABLE_FAILURES:
            value = None
        return Outcome(value, failure=failed.failure, detail=_describe_failure(settings, failed))

    return [fallback(outcome) if outcome.failure else outcome for outcome in batch]


def _worst(settings: PartSettings, batch: Iterable[Outcome]) -> float:
    """A value that gains nothing over 0 or over any sample of the batch."""
    values = [0.0, *(outcome.value for outcome in batch if outcome.value is not None)]
    return max(values) if settings.weight < 0 else min(values)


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
