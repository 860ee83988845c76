"""MERGED: What becomes of a reward's failures: they are shown once, given a score, and may stop the run.

One reward over many samples: how they are put into calls, and how a failed call is traced to its sample.

The weighted sum of a config's rewards.
"""

import contextlib
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, Self

from rewards.pool import ProcessLostError, ProcessPool
from rewards.records import (
    FIELDS,
    Outcome,
    Progress,
    RewardError,
    RewardInput,
    RewardSetupError,
    Score,
    Signature,
    find_column,
)
from rewards.settings import RewardSettings

Groups = Sequence[Sequence[RewardInput]]


class Scorer:
    """A context manager. The rewards load in the background, each in processes of its own.

    A `keep_going` scorer goes on whatever fails.
    """

    def __init__(self, settings: Sequence[RewardSettings], keep_going: bool = False) -> None:
        self.settings = {entry.title: entry for entry in settings}
        self.parts: dict[str, Part] = {}
        self.watches = {entry.title: Watch(entry, keep_going) for entry in settings}
        with contextlib.ExitStack() as stack:
            for entry in settings:
                self.parts[entry.title] = Part(entry)
                stack.callback(self.parts[entry.title].pool.close)
            self._closing = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def signatures(self, labels: Collection[str] | None = None) -> dict[str, Signature]:
        return {label: part.pool.signature for label, part in self.parts.items() if labels is None or label in labels}

    def check_columns(self, labels: Collection[str], columns: Collection[str], source: str) -> None:
        """Refuses a reward that asks for something that this data cannot give it."""
        for label, signature in self.signatures(labels).items():
            for name in signature.needs:
                if name not in FIELDS and not find_column(name, columns):
                    own = FIELDS if signature.form == "sample" else ()
                    raise RewardSetupError(
                        f"The reward {label} (called in {signature.form} form) asks for {name!r}, which {source} does "
                        f"not have. Its parameters may be: {', '.join(dict.fromkeys([*own, *columns]))}, and the "
                        "keys of its `settings`"
                    )

    def unreadable(self, labels: Collection[str], rows: Sequence[tuple[Any, Mapping[str, Any]]]) -> dict[int, str]:
        """Of answers with their rows' columns: where some reward has no gold that it can use, and that gold's name."""
        found: dict[int, str] = {}
        for label, signature in self.signatures(labels).items():
            if "answer" in signature.needs:
                found |= {i: "answer" for i, (answer, _) in enumerate(rows) if answer is None}
            if name := signature.gold:
                golds = [answer if name == "answer" else row.get(find_column(name, row) or "") for answer, row in rows]
                found |= {i: name for i, fine in enumerate(self.parts[label].readable(golds)) if not fine}
        return dict(sorted(found.items()))

    def gold_advice(self, labels: Collection[str]) -> str:
        """What those rewards advise about golds that they cannot read. It is empty if none has anything to say."""
        advice = (signature.gold_advice for signature in self.signatures(labels).values())
        return " ".join(dict.fromkeys(filter(None, advice)))

    def score(self, groups: Groups, progress: Progress) -> list[list[Score]]:
        """A group is the samples of one prompt."""
        asked = {label: [[a for a in group if self._asks(label, a)] for group in groups] for label in self.parts}
        coming = {label: part.score(asked[label], progress) for label, part in self.parts.items()}
        outcomes = {label: self._collect(label, asked[label], coming[label]) for label in self.parts}
        results = {label: iter(self._with_stand_ins(label, batch)) for label, batch in outcomes.items()}
        unfinished = {label: Outcome(worst(self.parts[label].settings, batch)) for label, batch in outcomes.items()}

        def result(label: str, attempt: RewardInput) -> Outcome:
            return next(results[label]) if self._asks(label, attempt) else unfinished[label]

        return [
            [self._total({label: result(label, a) for label in self.parts if label in a.rewards}) for a in group]
            for group in groups
        ]

    def _asks(self, label: str, attempt: RewardInput) -> bool:
        return label in attempt.rewards and (attempt.finished or not self.parts[label].settings.require_finished)

    def _collect(self, label: str, groups: Groups, coming: Iterator[Outcome]) -> list[Outcome]:
        batch: list[Outcome] = []
        for group in groups:
            outcomes = list(islice(coming, len(group)))
            self.watches[label].group(group, outcomes)
            batch += outcomes
        self.watches[label].batch(batch)
        return batch

    def _with_stand_ins(self, label: str, batch: list[Outcome]) -> list[Outcome]:
        settings = self.parts[label].settings
        examples = {outcome.failure: outcome for outcome in batch if outcome.failure}
        values = {kind: stand_in(settings, example, batch) for kind, example in examples.items()}
        return [Outcome(values[o.failure], {}, o.failure, explain(settings, o)) if o.failure else o for o in batch]

    def _total(self, outcomes: dict[str, Outcome]) -> Score:
        counted = [(w, outcome) for label, outcome in outcomes.items() if (w := self.parts[label].settings.weight)]
        weighted = [weight * outcome.value for weight, outcome in counted if outcome.value is not None]
        withdrawn = any(outcome.failure and outcome.value is None for _, outcome in counted)
        evasive = any(outcome.failure in EVASIVE for _, outcome in counted)
        return Score(
            total=math.fsum(weighted) if weighted and (evasive or not withdrawn) else None,
            parts={label: outcome.value for label, outcome in outcomes.items()},
            extras={f"{label}/{name}": v for label, outcome in outcomes.items() for name, v in outcome.extras.items()},
            failures={label: outcome.detail for label, outcome in outcomes.items() if outcome.failure},
            texts={f"{label}/{name}": t for label, outcome in outcomes.items() for name, t in outcome.texts.items()},
        )


logger = logging.getLogger("grpo.rewards")

GOLDS_PER_CALL = 64


class Part:
    def __init__(self, settings: RewardSettings) -> None:
        self.settings = settings
        self.pool = ProcessPool(settings)
        self._told_of_splitting = False

    def score(self, groups: Sequence[Sequence[RewardInput]], progress: Progress) -> Iterator[Outcome]:
        """Starts on all of them at once, and yields the outcomes in order."""
        calls: list[list[Sequence[RewardInput]]] = []
        if not self.pool.signature.together:
            calls = [[[attempt]] for group in groups for attempt in group]
        else:
            for group in filter(None, groups):
                if not calls or sum(map(len, calls[-1])) + len(group) > self.settings.batch_size:
                    calls.append([])
                calls[-1].append(group)
        return chain.from_iterable(self.pool.threads.map(lambda call: self._settle(call, progress), calls))

    def readable(self, golds: Sequence[Any]) -> list[bool]:
        """A gold that hangs or crashes the check is unreadable."""

        def check(chunk: Sequence[Any]) -> list[bool]:
            try:
                return [bool(outcome.value) for outcome in self.pool.call("readable", chunk, Progress())]
            except ProcessLostError:
                return [verdict for gold in chunk for verdict in check([gold])]

        chunks = (golds[start : start + GOLDS_PER_CALL] for start in range(0, len(golds), GOLDS_PER_CALL))
        return list(chain.from_iterable(self.pool.threads.map(check, chunks)))

    def _settle(self, groups: Sequence[Sequence[RewardInput]], progress: Progress) -> list[Outcome]:
        """A call that fails as a whole is repeated by group, then by sample, so that it costs only the culprit."""
        attempts = [attempt for group in groups for attempt in group]
        whole = self._try(attempts, progress)
        if not isinstance(whole, Outcome):
            return whole
        if len(groups) > 1:
            outcomes = [outcome for group in groups for outcome in self._settle([group], progress)]
        else:
            outcomes = [self._settle([[attempt]], progress)[0] for attempt in attempts]
            sound = [i for i, outcome in enumerate(outcomes) if not outcome.failure]
            if self.pool.signature.batched and 1 < len(sound) < len(attempts):
                again = self._try([attempts[i] for i in sound], progress)  # it may compare a group's samples
                for i, outcome in zip(sound, [] if isinstance(again, Outcome) else again, strict=False):
                    outcomes[i] = outcome
        if not any(outcome.failure for outcome in outcomes) and not self._told_of_splitting:
            self._told_of_splitting = True
            logger.warning(
                f"the reward {self.settings.title} failed ({whole.failure}) on {len(attempts)} samples at once, and "
                f"scored them in smaller calls. Mend it, lower its batch_size or raise its limits. {whole.detail}"
            )
        return outcomes

    def _try(self, attempts: Sequence[RewardInput], progress: Progress) -> list[Outcome] | Outcome:
        """Each sample's outcome, or the one failure that befell several."""
        try:
            outcomes = self.pool.call("score", [self._message(attempt) for attempt in attempts], progress)
        except ProcessLostError as lost:
            return lost.outcome
        shared = self.pool.signature.batched and len(attempts) > 1 and all(o.failure for o in outcomes)
        return outcomes[0] if shared else outcomes

    def _message(self, attempt: RewardInput) -> dict[str, Any]:
        signature = self.pool.signature
        if signature.wants_all:
            return vars(attempt)
        wanted = filter(None, (find_column(name, attempt.columns) for name in signature.wants))
        return vars(attempt) | {"columns": {name: attempt.columns[name] for name in wanted}}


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
    """Follows one reward's outcomes. Unless it is `keep_going`, it raises RewardError when the run should stop."""

    def __init__(self, settings: RewardSettings, keep_going: bool) -> None:
        self.settings, self.keep_going = settings, keep_going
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
        if self.settings.on_failure == "stop" and not self.keep_going:
            raise RewardError(f"on_failure is stop, and {self.latest}")
        # An exception is new if it is raised at a new place, whatever its message quotes of the sample.
        places = [line for line in outcome.detail.splitlines() if line.startswith("  File ")]
        kind = f"{outcome.failure} {places[-1:]}"
        if kind not in self.shown:
            self.shown.add(kind)
            logger.warning(f"{self.latest}\nFurther failures of this kind are only counted.")

    def _stop(self, extent: str) -> None:
        if not self.keep_going and self.settings.max_failure_rate < 1:
            raise RewardError(
                f"The reward {self.settings.title} keeps failing: on {extent}. Mend it, or set its max_failure_rate "
                f"to 1 to go on regardless. Most recently, {self.latest}"
            )


def _cut(text: str) -> str:
    return text if len(text) <= 1000 else f"{text[:500]} … {text[-500:]}"
