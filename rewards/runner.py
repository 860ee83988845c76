"""The driver's side of one reward: its samples become calls, and a failed call is traced to the sample at fault."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

from rewards.failures import (
    Groups,
)
from rewards.pool import Pool, Process, portable
from rewards.records import (
    Outcome,
    ProcessLostError,
    Progress,
    RewardInput,
    RewardSetupError,
    Signature,
    as_list,
    find_column,
)
from rewards.settings import ENTRY_POINTS, Http, OwnSettings, RewardSettings

logger = logging.getLogger("grpo")


GOLDS_PER_CALL = 64
MAX_DEFAULT_WORKERS = 8
GRACE_SECONDS = 1.0  # beyond the timeout, as the process of an async reward cancels a late sample itself


class RewardRunner:
    """Each of its threads waits on one process, so time in the queue counts for no timeout."""

    def __init__(self, settings: RewardSettings, has_environments: bool, scrub: Callable[[str], str]) -> None:
        self.settings, self.name, self._warned_of_splitting = settings, f"reward {settings.title}", False
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = settings.workers or min(cores, MAX_DEFAULT_WORKERS)
        kind, source = self._source()
        request = {"kind": kind, "source": source, "arguments": settings.arguments()}
        request |= {"form": getattr(settings, "form", "auto"), "has_environments": has_environments}
        self._file = Path(source.rpartition(":")[0] if kind == "function" and isinstance(source, str) else "")
        variables = {"OMP_NUM_THREADS": str(max(1, cores // workers)), **os.environ}
        self._pool = Pool(self.name, settings, "rewards.reward:Reward", request, variables, scrub)
        self._threads = ThreadPoolExecutor(workers, f"reward-{settings.title}")
        self._idle, self._code = list[Process](), self._read_file()
        self._signature = self._threads.submit(self._start, self._idle)

    @property
    def signature(self) -> Signature:
        """Waits until the reward has loaded, and raises RewardSetupError if it cannot."""
        return self._signature.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.kill()
        self._threads.shutdown()
        self._pool.close()
        for process in self._idle:
            process.close()

    def score(self, groups: Groups, progress: Progress) -> Iterator[Outcome]:
        """Starts on all the samples at once, and yields their outcomes in order."""
        calls: list[list[Sequence[RewardInput]]] = []
        if not self.signature.takes_many:
            calls = [[[sample]] for group in groups for sample in group]
        elif isinstance(self.settings, Http):  # a server's limit on open requests holds for a large group too
            samples, size = list(chain.from_iterable(groups)), self.settings.batch_size
            calls = [[samples[start : start + size]] for start in range(0, len(samples), size)]
        else:
            for group in filter(None, groups):
                if not calls or sum(map(len, calls[-1])) + len(group) > self.settings.batch_size:
                    calls.append([])
                calls[-1].append(group)
        return chain.from_iterable(self._threads.map(lambda call: self._call_or_split(call, progress), calls))

    def readable(self, golds: Sequence[Any]) -> list[bool]:
        """Whether the reward can use each gold. One that hangs or crashes the check is unreadable."""

        def check(chunk: Sequence[Any]) -> list[bool]:
            try:
                return self._request("readable", chunk)
            except ProcessLostError:
                if len(chunk) == 1:
                    return [False]
                return [verdict for gold in chunk for verdict in check([gold])]

        chunks = (golds[start : start + GOLDS_PER_CALL] for start in range(0, len(golds), GOLDS_PER_CALL))
        return list(chain.from_iterable(self._threads.map(check, chunks)))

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
            if self.signature.batched and 1 < len(scored) < len(samples):
                again = self._call([samples[i] for i in scored], progress)
                if not isinstance(again, Outcome):
                    for i, outcome in zip(scored, again, strict=True):
                        outcomes[i] = outcome
        if not any(outcome.failure for outcome in outcomes) and not self._warned_of_splitting:
            self._warned_of_splitting = True
            logger.warning(
                f"the {self.name} failed ({whole.failure}) on {len(samples)} samples at once, and "
                "scored them in smaller calls. Mend it, lower its batch_size or raise its limits. "
                + self._pool.scrub(whole.detail)
            )
        return outcomes

    def _call(self, samples: Sequence[RewardInput], progress: Progress) -> list[Outcome] | Outcome:
        """Each sample's outcome, or a single outcome if a call with several samples failed as a whole."""
        try:
            outcomes = self._request("score", list(map(self._message, samples)), vars(progress))
        except ProcessLostError as lost:
            failed = Outcome(failure=lost.failure, detail=lost.detail)
            return failed if len(samples) > 1 else [failed]
        failed_as_one = self.signature.batched and len(samples) > 1 and all(o.failure for o in outcomes)
        return outcomes[0] if failed_as_one else outcomes

    def _message(self, sample: RewardInput) -> dict[str, Any]:
        """The sample's fields, without the large ones and the columns that the reward does not ask for."""
        signature = self.signature
        ids = tuple(as_list(sample.completion_ids)) if "completion_ids" in signature.costly else ()
        fields = vars(sample) | {"completion_ids": ids, "episode": None}
        if "environment" not in signature.costly:
            fields["environment"] = None
        if not (signature.wants_all or signature.form == "trl" or "messages" in signature.wants):
            fields["messages"] = None
        fields["images"] = list(sample.images) if "images" in signature.wants else []
        if signature.wants_all:
            return fields
        wanted = filter(None, (find_column(name, sample.columns) for name in signature.wants))
        return fields | {"columns": {name: sample.columns[name] for name in wanted}}

    def _request(self, task: str, *arguments: Any, may_repeat: bool = True) -> list[Any]:
        """Runs the task in an idle process or a new one, or raises ProcessLostError."""
        own = list[Process]()
        with contextlib.suppress(IndexError):
            own.append(self._idle.pop())
        if own and own[0].has_ended:  # it died while idle, so no sample is to blame
            own.pop().close()
        if not own:
            self._start(own)
        try:
            results = own[0].request(
                self.settings.timeout + GRACE_SECONDS * self.signature.takes_many, task, *arguments
            )
        except ProcessLostError as lost:
            if not (lost.was_signalled and may_repeat):  # a signal may not have been the sample's doing
                raise
            results = self._request(task, *arguments, may_repeat=False)
            logger.warning(f"a process of the {self.name} was killed or stopped. Another has done its work.")
            return results
        results = [Outcome(**fields) for fields in results] if task == "score" else results
        if task == "score" and any(outcome.failure in ("memory", "timeout") for outcome in results):
            own.pop().close()  # it may still hold the memory, or a thread that hangs
        self._idle += own
        return results

    def _start(self, processes: list[Process], may_repeat: bool = True) -> Signature:
        """Adds to the list a process that has loaded the reward."""
        if (code := self._read_file()) != self._code:
            self._code = code
            logger.warning(f"the file of the {self.name} has changed, and a new process has loaded that.")
        try:
            process, fields = self._pool.describe()
        except RewardSetupError as error:
            if may_repeat and getattr(error.__cause__, "was_signalled", False):
                return self._start(processes, may_repeat=False)
            raise
        processes.append(process)
        return Signature(**fields)

    def _read_file(self) -> bytes | None:
        return self._file.read_bytes() if self._file.suffix == ".py" and self._file.is_file() else None

    def _source(self) -> tuple[str, Any]:
        if not isinstance(self.settings, OwnSettings):
            return "built-in", self.settings.implementation
        if self.settings.name:
            return "entry point", (ENTRY_POINTS, self.settings.name)
        return "function", portable(self.settings.function, self.name)
