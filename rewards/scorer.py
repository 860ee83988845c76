"""The weighted sum of a config's rewards."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Self

from rewards.failures import EVASIVE, Watch, explain, stand_in, worst
from rewards.part import Part
from rewards.records import FIELDS, Outcome, Progress, RewardInput, RewardSetupError, Score, Signature, find_column
from rewards.settings import RewardSettings

Groups = Sequence[Sequence[RewardInput]]


class Scorer:
    """A context manager. The rewards load in the background, each in processes of its own.

    A `patient` scorer goes on whatever fails.
    """

    def __init__(self, settings: Sequence[RewardSettings], patient: bool = False) -> None:
        self.parts: dict[str, Part] = {}
        self.watches = {entry.title: Watch(entry, patient) for entry in settings}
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
