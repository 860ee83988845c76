"""Draws the turns of episodes on the rollout workers. Unlike a group's samples, turns come and go one by one."""

from collections import defaultdict
from dataclasses import dataclass

from grpo.rollout.pool import Worker, WorkerPool
from rollout_workers.engine import Engine
from rollout_workers.types import Request, Sample, Sampling


@dataclass(frozen=True)
class TurnRequest:
    group: int  # a group's turns go to one worker, which has their contexts in its cache
    request: Request
    sampling: Sampling


class TurnSampler:
    """For one batch of episodes. The turns of a worker that is lost are drawn again by another."""

    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool
        self.pending: dict[int, TurnRequest] = {}  # by the episode's number
        self._running: dict[int, Worker] = {}
        self._used: set[Worker] = set()
        pool.restarts.clear()

    def advance(self, seconds: float | None) -> dict[int, Sample]:
        """Lets the engines work for about that long, or else until every turn has ended. Returns those that have."""
        ended: dict[int, Sample] = {}
        while self.pending:
            ended |= self._advance(seconds)
            if seconds is not None:
                break
        return ended

    def _advance(self, seconds: float | None) -> dict[int, Sample]:
        self.pool.before_sampling()
        workers, new = self.pool.workers, defaultdict[Worker, dict[int, tuple[Request, Sampling]]](dict)
        alive = set(workers)
        for number, turn in sorted(self.pending.items()):
            if self._running.get(number) not in alive:
                self._running[number] = worker = workers[turn.group % len(workers)]
                new[worker][number] = turn.request, turn.sampling
        busy = dict.fromkeys(self._running.values())
        results = self.pool.on_each(lambda w: w.call(Engine.advance, new[w], seconds, w not in self._used), busy)
        self._used.update(busy)
        for worker, result in results.items():
            for number, group in result.ended.items():
                self.pool.check_versions(worker, group)
                del self.pending[number], self._running[number]
        return {number: sample for result in results.values() for number, (sample,) in result.ended.items()}
