"""One reward over many samples: how they are put into calls, and how a failed call is traced to its sample."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from rewards.pool import ProcessPool
from rewards.process import ProcessLostError
from rewards.records import Outcome, Progress, RewardInput, find_column
from rewards.settings import RewardSettings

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
