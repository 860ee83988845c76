"""Sends the learner's weights to the rollout workers, in buckets of a few layers that never pass through the driver."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Concatenate, cast

from grpo.cluster.actors import Actor, Call, P, R, gather
from grpo.cluster.host import free_address
from grpo.learner.actors import LearnerActors
from grpo.learner.learner import Learner
from grpo.sync.pool import Worker, WorkerPool
from rollout_workers.engine import Engine
from rollout_workers.types import Phase
from rollout_workers.vllm_engine import VllmEngine


class WorkerOutdatedError(Exception):
    """A worker needs the weights while the learner is changing them."""


class WeightSync:
    """It also lets the learner and the engines take turns on a shared GPU that has no room for both."""

    def __init__(self, pool: WorkerPool, learner: LearnerActors) -> None:
        self.pool, self.learner = pool, learner
        self.transport, self.turns = pool.spec.engine_spec.transport, pool.spec.engine_spec.turns
        self._learner_phase = Phase.LEARN
        self._is_paused = False
        self._nccl_group: list[Worker] = []

    def prepare_to_sample(self) -> None:
        self._prepare(Phase.SAMPLE)

    def on_all_workers(self, call: Callable[[Worker], Call[R]]) -> dict[Worker, R]:
        """Repeats the call until all have answered it, as one that is lost is replaced."""
        self.pool.restarts.clear()
        while True:
            self.prepare_to_sample()
            answers = self.pool.on_each(call)
            if not self.pool.lost:
                return {worker: answers[worker] for worker in self.pool.workers}

    def on_learner(self, method: Callable[Concatenate[Learner, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        self.make_room_for_learner()
        return self.learner.run(method, *args, **kwargs)

    def push(self, version: int) -> None:
        """Gives every worker the learner's weights. A worker that is replaced later gets them too."""
        self.pool.version, self.pool.outdated = version, set(self.pool.workers)
        self.pool.restarts.clear()
        self._prepare(Phase.SYNC)

    def make_room_for_learner(self) -> None:
        if self.turns:
            self._prepare(Phase.LEARN)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For sampling while the learner updates. If a new worker needs weights, WorkerOutdatedError is raised."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _prepare(self, phase: Phase) -> None:
        """Replaces lost workers, sends the weights to outdated ones unless `phase` is LEARN, and enters `phase`."""
        while True:
            outdated = [worker for worker in self.pool.workers if worker in self.pool.outdated]
            if self.pool.lost:
                self._set_learner_phase(Phase.SAMPLE)  # a new engine starts with all of its GPU memory
                self.pool.replace_lost()
            elif outdated and self.learner.buckets and phase != Phase.LEARN:
                if self._is_paused:
                    raise WorkerOutdatedError(outdated[0].name)
                if self._set_phase(Phase.SYNC):
                    self._send(outdated, self.learner.buckets)
            elif self._set_phase(phase):
                return

    def _set_phase(self, phase: Phase) -> bool:
        """The side that gives up GPU memory goes first. Returns False if a worker was lost meanwhile."""
        if self.turns and phase != self.pool.phase:
            self.pool.phase, for_engines = None, min(phase, self.turns.engine)
            self._set_learner_phase(min(phase, self._learner_phase))
            self.pool.on_each(lambda worker: worker.call(Engine.set_phase, for_engines))
            if self.pool.lost:
                return False
            self._set_learner_phase(phase)
            self.pool.phase = phase
        return True

    def _set_learner_phase(self, phase: Phase) -> None:
        if self.turns and self.learner.buckets and phase != self._learner_phase:
            # Even a rank that keeps all its tensors must free what torch has cached.
            calls = self.learner.start(Learner.set_phase, max(phase, self.turns.learner))
            self._learner_phase = phase  # before the wait, which a signal may cut short while the calls go on
            self.learner.wait(calls)

    def _send(self, workers: Iterable[Worker], buckets: int) -> None:
        """A worker that is lost on the way drops out, and `_prepare` replaces it."""
        if self.transport == "nccl":
            workers = self._broadcast(buckets)
        else:
            workers = self.pool.on_each(lambda worker: worker.call(Engine.begin_weights), workers)
            workers = (self._share if self.transport == "cuda-ipc" else self._stream)(workers, buckets)
        workers = self.pool.on_each(lambda worker: worker.call(Engine.finish_weights, self.pool.version), workers)
        self.learner.wait(self.learner.start(Learner.release_bucket))
        self.pool.outdated.difference_update(workers)

    def _stream(self, workers: Iterable[Worker], buckets: int) -> Iterable[Worker]:
        """Through the object store. Rank 0 puts each bucket there while the workers load the one before."""
        loading: dict[Worker, Call[None]] = {}
        for number in range(buckets):
            bucket = self.learner.run_by_reference(Learner.make_bucket, number, {0})[0]
            if number:
                workers = self.pool.on_each(loading.__getitem__, loading)
            loading = {worker: worker.call(Engine.receive_weights, bucket) for worker in workers}
        return self.pool.on_each(loading.__getitem__, loading)

    def _share(self, workers: Iterable[Worker], buckets: int) -> Iterable[Worker]:
        """With CUDA IPC each worker reads from the rank on its own GPU, which keeps one bucket at a time."""
        places = {worker: place for place, worker in enumerate(self.pool.workers)}
        for number in range(buckets):
            ranks = {worker: places[worker] for worker in workers}
            made = self.learner.run_by_reference(Learner.make_bucket, number, set(ranks.values()))
            loading = {worker: worker.call(Engine.receive_weights, made[rank]) for worker, rank in ranks.items()}
            workers = self.pool.on_each(loading.__getitem__, loading)
        return workers

    def _broadcast(self, buckets: int) -> Iterable[Worker]:
        """NCCL sends to all workers or to none. One that is lost half-way blocks the others, and ends the run."""
        workers = self.pool.workers
        self.pool.on_each(lambda worker: worker.run(int))  # a ping, to find dead workers first
        if self.pool.lost:
            return []
        if workers != self._nccl_group:
            self._connect(workers)
        gather([worker.call(Engine.begin_weights) for worker in workers])
        for number in range(buckets):
            bucket = self.learner.run_by_reference(Learner.make_bucket, number, {0})[0]
            sending = self.learner.start(Learner.broadcast_bucket)
            self.learner.wait([*sending, *(worker.call(Engine.receive_weights, bucket) for worker in workers)])
        return workers

    def _connect(self, engines: list[Worker]) -> None:
        """The learner is rank 0 of the NCCL group, and each engine is told the rank of its first GPU."""
        workers = cast(list[Actor[VllmEngine]], engines)  # only vLLM is ever given this transport
        gpus = self.pool.spec.engine_spec.tensor_parallel
        host, port = self.learner.actors[0].run(free_address).result()
        size = 1 + gpus * len(workers)
        joining = [w.call(VllmEngine.connect, host, port, size, 1 + gpus * n) for n, w in enumerate(workers)]
        self.learner.wait([*self.learner.start(Learner.connect, host, port, size), *joining])
        self._nccl_group = list(engines)
