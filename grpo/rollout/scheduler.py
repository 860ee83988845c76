"""The scheduler runs the drivers of rollouts, gives their turns to the workers, and repeats those of a lost one.

In rounds, the engines get turns only when nothing else is left to do, and draw all of them. So timing never decides
which are batched together, and a run can be repeated to the bit. Otherwise they work in slices, and take turns as
they have room.
"""

import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo.cluster.actors import Call, as_completed, first_completed
from grpo.episodes.rollout import Draw, Driver
from grpo.errors import ActorError, ActorLostError
from grpo.sync.pool import Worker, WorkerPool
from rollout_workers.engine import Engine
from rollout_workers.types import Advanced, Sample

SLICE_SECONDS = 0.1  # how long an engine works before it reports, and can take turns or weights. Half that in episodes.
BACKLOG = 1.5  # an engine holds this many times what its batch has room for, so it can refill that within a slice
URGENT = -(2**40)  # is added to a task's number, and low numbers go first


@dataclass(eq=False)
class Job:
    """The drivers of one group. Their turns go to one worker, which has their contexts in its cache."""

    place: int  # in its batch. In rounds, that chooses the worker.
    blocks: bool  # whether they make calls that block, as an episode's do. Only so many of those run at once.
    left: int
    worker: Worker | None = None


@dataclass(eq=False)
class Task:
    job: Job
    driver: Driver


class Scheduler:
    def __init__(self, pool: WorkerPool, prepare: Callable[[], None], in_rounds: bool, most_episodes: int) -> None:
        """`prepare` makes the workers ready to sample: it replaces those that are lost, and gives them the weights."""
        self.pool, self.prepare, self.in_rounds, self.most_episodes = pool, prepare, in_rounds, most_episodes
        self._numbers, self._threads = itertools.count(), ThreadPoolExecutor(most_episodes, "episode")
        self._forget()

    def submit(self, drivers: Sequence[Driver], place: int, blocks: bool, urgent: bool = False) -> Job:
        if not self._tasks:  # so that each engine empties its cache, as one that was replaced has none
            self._loads.clear()
            self.pool.restarts.clear()
        job = Job(place, blocks, len(drivers))
        for driver in drivers:
            self._tasks[number := next(self._numbers) + URGENT * urgent] = Task(job, driver)
            if blocks:
                (self._urgent if urgent else self._unstarted).append(number)
            else:
                self._resume(number)
        return job

    def finish(self, jobs: Sequence[Job]) -> None:
        """Works until those jobs are done. After an error, nothing that was submitted goes on."""
        try:
            for job in jobs:
                while job.left:
                    self.start()
                    self.wait()
        except BaseException:
            self.clear()
            raise

    def start(self, may_prepare: bool = True) -> bool:
        """Sets going all that can go. Returns whether there is anything to wait for."""
        while (queue := self._urgent or self._unstarted) and self._episodes < self.most_episodes:
            self._episodes += 1
            self._resume(queue.popleft())
        if (self._asked or self._given) and not (self.in_rounds and (self._calls or self._slices)):
            if may_prepare:
                self.prepare()
            self._start_slices()
        return bool(self._slices or self._calls)

    def wait(self) -> None:
        """Waits for a slice or a call to end, and hands each driver what it has asked for."""
        if self._slices:
            self._finish_slices()
        else:
            wait(self._calls, SLICE_SECONDS, FIRST_COMPLETED)
        for call in [call for call in self._calls if call.done()]:
            self._resume(self._calls.pop(call), None if call.exception() else call.result(), call.exception())
        if not (self.in_rounds and (self._asked or self._given)):
            for number in sorted(self._drawn):
                self._resume(number, self._drawn.pop(number))

    def settle(self) -> None:
        """Lets the slices that are under way end, and starts no others."""
        while self._slices:
            self.wait()

    def clear(self) -> None:
        """Gives up every task. An episode's process is closed as soon as no thread is using it."""
        for call, number in self._calls.items():
            call.cancel()
            call.add_done_callback(partial(lambda driver, _: driver.close(), self._tasks.pop(number).driver))
        for task in self._tasks.values():
            task.driver.close()
        self._forget()

    def close(self) -> None:
        self.clear()
        self._threads.shutdown(wait=False)

    def _forget(self) -> None:
        self._tasks: dict[int, Task] = {}
        # A task is in one of these six. It waits for its start, for a call, for a worker, for that one's samples, or
        # for the end of the round.
        self._urgent, self._unstarted = deque[int](), deque[int]()
        self._calls: dict[Future[Any], int] = {}
        self._asked: dict[int, Draw] = {}
        self._given: dict[int, Draw] = {}
        self._drawn: dict[int, list[Sample]] = {}
        self._slices: dict[Worker, Call[Advanced]] = {}
        self._loads: dict[Worker, int] = {}  # the samples that each has yet to finish, once it has been given any
        self._episodes = 0

    def _resume(self, number: int, result: Any = None, error: BaseException | None = None) -> None:
        task = self._tasks[number]
        with contextlib.suppress(StopIteration):
            wanted = task.driver.throw(error) if error else task.driver.send(result)
            if isinstance(wanted, Draw):
                self._asked[number] = wanted
            else:
                self._calls[self._threads.submit(wanted)] = number
            return
        del self._tasks[number]
        task.job.left -= 1
        self._episodes -= task.job.blocks

    def _start_slices(self) -> None:
        usable = [each for each in self.pool.workers if each not in self.pool.lost and each not in self.pool.outdated]
        for lost in self._loads.keys() - usable:  # its turns are drawn again, from their beginnings
            del self._loads[lost]
            self._slices.pop(lost, None)
            for task_number, task in self._tasks.items():
                if task.job.worker is lost and task_number in self._given:
                    self._asked[task_number] = self._given.pop(task_number)
        idle = {worker: self._loads.get(worker, 0) for worker in usable if worker not in self._slices}
        new = defaultdict[Worker, dict[int, Draw]](dict)
        for number in sorted(self._asked) if idle else ():
            if (worker := self._choose_worker(job := self._tasks[number].job, usable, idle)) in idle:
                job.worker = worker
                new[worker][number] = self._given[number] = draw = self._asked.pop(number)
                idle[worker] += draw.sampling.samples
        seconds = None if self.in_rounds else SLICE_SECONDS / (2 if self._episodes else 1)
        for worker in idle.keys() & {self._tasks[number].job.worker for number in self._given}:
            self._slices[worker] = worker.call(Engine.advance, new[worker], seconds, worker not in self._loads)
            self._loads[worker] = idle[worker]

    def _choose_worker(self, job: Job, usable: list[Worker], idle: dict[Worker, int]) -> Any:
        if job.worker in usable:
            return job.worker
        if self.in_rounds:
            return usable[job.place % len(usable)]
        worker = min(idle, key=idle.__getitem__)
        return worker if idle[worker] < BACKLOG * self.pool.spec.engine_spec.concurrency else None

    def _finish_slices(self) -> None:
        calls = list(self._slices.values())
        for call, result in as_completed(calls) if self.in_rounds else first_completed(calls).items():
            del self._slices[call.actor]
            if isinstance(result, ActorLostError):
                self.pool.lost[call.actor] = result
            elif isinstance(result, ActorError):
                raise result
            else:
                self._loads[call.actor] = result.unfinished
                for number, samples in result.ended.items():
                    if not self.pool.spec.engine_spec.in_flight:  # or else the batch bounds their lag
                        self.pool.check_versions(call.actor, samples)
                    del self._given[number]
                    self._drawn[number] = samples
