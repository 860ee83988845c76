"""Keeps the rollout workers supplied with requests, for in-flight updates. A worker gets the next when it has room."""

from dataclasses import dataclass, field

from grpo.cluster.actors import Call, first_completed
from grpo.errors import ActorError, ActorLostError
from grpo.rollout.pool import Worker, WorkerPool
from rollout_workers.engine import Engine
from rollout_workers.types import Advanced, Request, Sample, Sampling

SLICE_SECONDS = 0.1  # how long an engine works before it reports its groups, and can take requests or weights
# An engine holds this many times the samples that its batch has room for, so it can refill the batch within a slice.
BACKLOG = 1.5

Requests = dict[int, tuple[Request, Sampling]]  # by their numbers


@dataclass
class Load:
    """What one worker is drawing."""

    requests: Requests = field(default_factory=dict)
    samples: int = 0  # those that are unfinished
    is_new: bool = True  # so its engine may hold what an earlier run has left


class Dispatcher:
    """Low numbers go first. The requests of a worker that is lost are drawn again, from their beginnings."""

    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool
        self.waiting: Requests = {}  # for a worker with room
        self.loads: dict[Worker, Load] = {}
        self.calls: dict[Worker, Call[Advanced]] = {}  # the slices under way

    def start_slices(self) -> None:
        """Hands out requests, and sets every idle worker going that has any."""
        usable = [each for each in self.pool.workers if each not in self.pool.lost and each not in self.pool.outdated]
        for lost in set(self.loads) - set(usable):
            self.waiting |= self.loads.pop(lost).requests
            self.calls.pop(lost, None)
        idle = {worker: self.loads.setdefault(worker, Load()) for worker in usable if worker not in self.calls}
        new: dict[Worker, Requests] = {worker: {} for worker in idle}
        for number in sorted(self.waiting) if idle else ():
            worker = min(idle, key=lambda each: idle[each].samples)
            if idle[worker].samples >= BACKLOG * self.pool.spec.engine_spec.concurrency:
                break
            new[worker][number] = idle[worker].requests[number] = _, sampling = self.waiting.pop(number)
            idle[worker].samples += sampling.samples
        for worker, load in idle.items():
            if load.requests:
                self.calls[worker] = worker.call(Engine.advance, new[worker], SLICE_SECONDS, load.is_new)
                load.is_new = False

    def finish_slices(self) -> dict[int, list[Sample]]:
        """Waits for a slice to end, and returns the groups of all the slices that have ended by then."""
        ended: dict[int, list[Sample]] = {}
        for call, result in first_completed(list(self.calls.values())).items():
            del self.calls[call.actor]
            if isinstance(result, ActorLostError):
                self.pool.lost[call.actor] = result
                continue
            if isinstance(result, ActorError):
                raise result
            load = self.loads[call.actor]
            load.samples = result.unfinished
            for number in result.ended:
                del load.requests[number]
            ended |= result.ended
        return ended

    def drop_all(self) -> None:
        busy = [worker for worker in self.pool.workers if self.loads.get(worker, Load()).requests]
        self.pool.on_each(lambda worker: worker.call(Engine.advance, {}, 0, True), busy)
        self.waiting, self.loads, self.calls = {}, {}, {}
