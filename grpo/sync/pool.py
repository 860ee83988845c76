"""The rollout workers, with the version of the weights that they hold. One that is lost is replaced."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from grpo.cluster.actors import Actor, ActorOptions, Call, R, as_completed
from grpo.cluster.placement import PlacementGroup, Resources
from grpo.errors import ActorError, ActorLostError, StaleSampleError, logger
from rollout_workers.engine import ENGINES, Engine
from rollout_workers.fingerprints import Changes
from rollout_workers.types import EngineSpec, Phase, Sample

Worker = Actor[Engine]


@dataclass(frozen=True)
class PoolSpec:
    """All that goes into building the rollout workers. Runs that agree in it can use the same workers."""

    engine: str
    engine_spec: EngineSpec
    workers: int
    resources: Resources


class WorkerPool:
    def __init__(self, spec: PoolSpec, options: ActorOptions) -> None:
        self.spec, self.options = spec, options
        self.placements = {f"rollout-{number}": PlacementGroup(spec.resources) for number in range(spec.workers)}
        self.workers: list[Worker] = []
        self.lost: dict[Worker, ActorLostError] = {}
        self.restarts = Counter[str]()  # counted anew for each batch and each sync
        # The weight sync keeps these up to date.
        self.version = 0  # of the weights that the workers must have
        self.outdated: set[Worker] = set()  # the workers that do not have them yet
        self.phase: Phase | None = Phase.SAMPLE  # the engines' phase on a shared GPU; None if it is unknown
        try:
            for name, placement in self.placements.items():
                placement.wait(name, options.recovery.placement_timeout)
                self.workers.append(self._start_worker(name))
        except BaseException:
            self.stop()
            raise

    def wait_until_started(self) -> None:
        self.on_each(lambda worker: worker.started)
        self.replace_all_lost()

    def changes(self, among: Sequence[Worker]) -> dict[Worker, Changes]:
        """A worker that has replaced one of those has no fingerprints, and is left out."""
        return self.on_each(lambda worker: worker.call(Engine.changes), [w for w in self.workers if w in among])

    def unfinished(self) -> int:
        """The number of samples that the workers had yet to finish at their last heartbeats."""
        return sum(worker.unfinished for worker in self.workers)

    def on_each(self, call: Callable[[Worker], Call[R]], among: Iterable[Worker] | None = None) -> dict[Worker, R]:
        """Returns the results of the workers that answered. Those that died or hang are put into `lost`."""
        results = {}
        for done, result in as_completed([call(worker) for worker in (self.workers if among is None else among)]):
            if isinstance(result, ActorLostError):
                self.lost[done.actor] = result
            elif isinstance(result, ActorError):
                raise result
            else:
                results[done.actor] = result
        return results

    def check_versions(self, worker: Worker, samples: Iterable[Sample]) -> None:
        if stale := {sample.weights_version for sample in samples} - {self.version}:
            raise StaleSampleError(
                f"{worker.name} sampled with version {min(stale)} of the weights, and the learner's "
                f"are version {self.version}. It missed a weight sync: see {worker.log}"
            )

    def replace_lost(self) -> None:
        """Starts a worker for each lost one, if the cluster has room. A replacement may fail too, so callers loop."""
        lost, self.lost, self.phase = self.lost, {}, None
        new = []
        for worker, loss in lost.items():
            if (count := self.restarts[worker.name]) >= self.options.recovery.max_restarts:
                raise ActorError(f"{loss}\nIt was replaced {count} times (recovery.max_restarts), to no avail.")
            self.restarts[worker.name] += 1
            worker.stop()
            if self._place_again(worker.name):
                logger.warning(f"{loss}\nStarting another {worker.name}.")
                new.append(self._start_worker(worker.name))
                self.workers[self.workers.index(worker)] = new[-1]
                continue
            self.workers.remove(worker)
            self.placements.pop(worker.name).release()
            if not self.workers:
                raise ActorError(f"{loss}\nIt was the last rollout worker, and the cluster has no room for another.")
            logger.warning(f"{loss}\nThe cluster has no room for another, so the run goes on with {len(self.workers)}.")
        self.on_each(lambda worker: worker.started, new)
        self.outdated.update(new)

    def reuse(self, options: ActorOptions) -> None:
        """Hands the workers to another run, which must send its weights before it samples."""
        self.options = options
        self.on_each(lambda worker: worker.reuse(options))

    def kill_workers(self) -> None:
        """Keeps the placement groups, as releasing one would also kill a learner rank that shares it."""
        for worker in self.workers:
            worker.stop()
        self.workers, self.lost = [], {}

    def stop(self) -> None:
        self.kill_workers()
        for placement in self.placements.values():
            placement.release()

    def replace_all_lost(self) -> None:
        """For when there is no learner yet, or at all. A new worker has the starting weights, which are version 0."""
        while self.lost:
            self.replace_lost()
        if not self.version:
            self.outdated.clear()

    def _start_worker(self, name: str) -> Worker:
        worker = Worker(name, self.options, self.placements[name].scheduling_strategy())
        worker.build(ENGINES[self.spec.engine], self.spec.engine_spec)
        return worker

    def _place_again(self, name: str) -> bool:
        """The worker's node may be gone, so it gets a new placement group, unless it shares one with a learner rank."""
        if not self.spec.engine_spec.shares_gpu:
            self.placements[name].release()
            self.placements[name] = PlacementGroup(self.spec.resources)
        return self.placements[name].is_ready(self.options.recovery.placement_timeout)


class PoolCache:
    """Starts a run's rollout workers. With `keep_warm`, those of a run that ended well are kept for the next run."""

    def __init__(self, keep_warm: bool = False) -> None:
        self.keep_warm = keep_warm
        self.pool: WorkerPool | None = None

    def holds(self, spec: PoolSpec) -> bool:
        return self.pool is not None and self.pool.spec == spec

    @contextlib.contextmanager
    def open(self, spec: PoolSpec, options: ActorOptions) -> Iterator[WorkerPool]:
        try:
            if self.pool and self.holds(spec):
                self.pool.reuse(options)
            else:
                self.stop()
                self.pool = WorkerPool(spec, options)
            yield self.pool
        except BaseException:
            self.stop()
            raise
        if not self.keep_warm:
            self.stop()

    def stop(self) -> None:
        if self.pool:
            self.pool.stop()
        self.pool = None
