"""Sends the learner's weights to the rollout workers, in buckets of a few layers that never pass through the driver."""

import contextlib
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from statistics import fmean
from typing import cast

from grpo.cluster.actors import Actor, gather
from grpo.cluster.host import free_address
from grpo.errors import RunError
from grpo.learner.actors import LearnerActors
from grpo.learner.learner import Learner
from grpo.rollout.pool import Worker, WorkerPool
from grpo.types import Trajectory
from rollout_workers.engine import Engine
from rollout_workers.types import Phase, Request, Sampling
from rollout_workers.vllm_engine import VllmEngine


class WorkerOutdatedError(Exception):
    """A worker needs the weights while the learner is changing them."""


class WeightSync:
    """It also lets the learner and the engines take turns on a GPU that they share."""

    def __init__(self, pool: WorkerPool, learner: LearnerActors) -> None:
        self.pool, self.learner = pool, learner
        self.transport, self.shares_gpu = pool.spec.engine_spec.transport, pool.spec.engine_spec.shares_gpu
        self._buckets: int | None = None  # unknown until the learner has loaded its model
        self._learner_phase = Phase.LEARN
        self._is_paused = False
        self._nccl_group: list[Worker] = []

    def attach(self) -> None:
        """Called once the learner is built. From now on each side is made ready before it is given work."""
        self._buckets = self.learner.wait(self.learner.start(Learner.count_buckets))[0]
        self.pool.before_sampling = lambda: self._prepare(Phase.SAMPLE)
        self.learner.before_run = self.make_room_for_learner

    def push(self, version: int) -> None:
        """Gives every worker the learner's weights. A worker that is replaced later gets them too."""
        self.pool.version, self.pool.outdated = version, set(self.pool.workers)
        self.pool.restarts.clear()
        self._prepare(Phase.SYNC)

    def make_room_for_learner(self) -> None:
        if self.shares_gpu:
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
            elif outdated and self._buckets and phase != Phase.LEARN:
                if self._is_paused:
                    raise WorkerOutdatedError(outdated[0].name)
                if self._set_phase(Phase.SYNC):
                    self._send(outdated, self._buckets)
            elif self._set_phase(phase):
                return

    def _set_phase(self, phase: Phase) -> bool:
        """The side that gives up GPU memory goes first. Returns False if a worker was lost meanwhile."""
        if self.shares_gpu and phase != self.pool.phase:
            self.pool.phase = None
            self._set_learner_phase(min(phase, self._learner_phase))
            self.pool.on_each(lambda worker: worker.call(Engine.set_phase, phase))
            if self.pool.lost:
                return False
            self._set_learner_phase(phase)
            self.pool.phase = phase
        return True

    def _set_learner_phase(self, phase: Phase) -> None:
        if self.shares_gpu and self._buckets and phase != self._learner_phase:
            calls = self.learner.start(Learner.set_phase, phase)
            self._learner_phase = phase  # before the wait, which a signal may cut short while the calls go on
            self.learner.wait(calls)

    def _send(self, workers: Iterable[Worker], buckets: int) -> None:
        """A worker that is lost on the way drops out, and `_prepare` replaces it."""
        if self.transport == "nccl":
            workers = self._broadcast(buckets)
        else:
            workers = self.pool.on_each(lambda worker: worker.call(Engine.begin_weights), workers)
            for number in range(buckets):
                workers = self._send_bucket(workers, number)
        workers = self.pool.on_each(lambda worker: worker.call(Engine.finish_weights, self.pool.version), workers)
        self.learner.wait(self.learner.start(Learner.release_bucket))
        self.pool.outdated.difference_update(workers)

    def _send_bucket(self, workers: Iterable[Worker], number: int) -> Iterable[Worker]:
        """With CUDA IPC each worker reads from the rank on its own GPU. Otherwise all read from rank 0."""
        ranks = {worker: self.pool.workers.index(worker) if self.transport == "cuda-ipc" else 0 for worker in workers}
        buckets = self.learner.run_by_reference(Learner.make_bucket, number, set(ranks.values()))
        return self.pool.on_each(lambda worker: worker.call(Engine.receive_weights, buckets[ranks[worker]]), workers)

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


GAP_LIMITS = {"float32": 1e-3, "bfloat16": 0.1}
PROBE_SAMPLES = 4
PROBE_TOKENS = 8
PROBE_LENGTH = 65 + PROBE_TOKENS  # so that the prompt fills two blocks of vLLM's prefix cache
PERTURBED_VERSION = -1
NOISE_SIZES = (0.05, 0.15, 0.5, 1.5, 5.0, 15.0)
MARGIN = 3  # how many times further a perturbation moves log-probs than the gap that is accepted after it
ENOUGH_MOVEMENT = 1.5  # whatever the limit is; more noise would only magnify rounding
NAMES_SHOWN = 8
FAILED = "The weight sync's self-test failed"


class SyncCheck:
    def __init__(
        self,
        sync: WeightSync,
        max_gap: float | None,
        temperature: float,
        vocabulary: int,
        unchecked: Sequence[str] = (),
    ) -> None:
        self.sync, self.pool, self.learner, self.unchecked = sync, sync.pool, sync.learner, unchecked
        self.dtype = self.pool.spec.engine_spec.dtype
        self.limit = max_gap or GAP_LIMITS[self.dtype]
        self.sampling = Sampling(PROBE_SAMPLES, PROBE_TOKENS, temperature)
        length = min(PROBE_LENGTH, self.pool.spec.engine_spec.max_length) - PROBE_TOKENS
        self.cached_prompt, self.new_prompt = (
            Request(tuple(random.Random(seed).choices(range(vocabulary), k=length)), seed) for seed in (0, 1)
        )

    def check_gap(self, gap: float, step: int) -> None:
        if not gap <= self.limit:
            raise RunError(
                f"At step {step} the sampler's log-probs {self._describe(gap)}. The likely cause is a weight "
                "sync that left out a tensor (often a tied output head), or a prefix cache that was not "
                f"cleared: see {self.pool.workers[0].log}. If the gap has crept up to the limit, it is rounding: raise "
                "sync.max_logprob_gap."
            )

    def probe_gap(self) -> float:
        """Samples the probe on every worker, and returns the largest gap."""
        return self._worst_gap(self._sample(self.cached_prompt))

    def push_and_probe(self, version: int, failure: str) -> None:
        self.sync.push(version)
        if not (gap := self.probe_gap()) <= self.limit:
            raise RunError(f"{failure} Log-probs {self._describe(gap)}.")

    def self_test(self, has_adapter: bool) -> None:
        """Changes every weight and syncs, which must change every row of every tensor in the engines.

        Then it restores the weights and syncs again, which must give back what the engines loaded from the files.
        Log-probs are compared each time as well, which shows stale caches and whatever else an engine derives.
        """
        if self.pool.version:  # the engines come from an earlier run
            self.push_and_probe(0, "The warm engines did not take the starting weights.")
        elif has_adapter:  # the engines have loaded only its base
            self.push_and_probe(0, "The engines did not take the weights with the starting adapter.")
        probes = self._sample(self.cached_prompt)
        if not (gap := self._worst_gap(probes)) <= self.limit:
            raise RunError(
                f"Before any weight sync, the sampler's log-probs {self._describe(gap)}. {self.pool.spec.engine} and "
                "the learner compute this model differently. Try model.dtype=float32 or rollout.engine=transformers."
            )
        moved = self._perturb(probes[0])
        self.sync.push(PERTURBED_VERSION)
        for worker, changes in self.pool.changes().items():
            if not changes.changed:
                raise RunError(f"{FAILED}: {worker.name} still samples from the old weights. See {worker.log}")
            self._refuse(worker, changes.stale, "kept old values")
        gap, limit = self.probe_gap(), min(self.limit, moved / MARGIN)
        diagnosis = None if gap <= limit else self._diagnose(limit)  # it waits, as the next check may name a tensor
        self.learner.run(Learner.restore)
        self.sync.push(0)
        if not has_adapter:  # which is in no file that the engines have loaded
            for worker, changes in self.pool.changes().items():
                self._refuse(worker, changes.changed, "did not return to the values in the model's files")
        if diagnosis:
            raise RunError(f"{FAILED}: log-probs {self._describe(gap, limit)}. {diagnosis}")
        if not (gap := self.probe_gap()) <= self.limit:
            raise RunError(f"{FAILED}: the first sync worked, but not the second. Log-probs {self._describe(gap)}.")

    def _refuse(self, worker: Worker, tensors: list[str], fault: str) -> None:
        if names := [name for name in tensors if not any(fnmatchcase(name, each) for each in self.unchecked)]:
            more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
            raise RunError(
                f"{FAILED}: these tensors of {worker.name} {fault}: {', '.join(names[:NAMES_SHOWN])}{more}. The engine "
                f"cannot reload this model: see {worker.log}, or try rollout.engine=transformers. If they are no "
                "weights of the model, list them in sync.unchecked_tensors."
            )

    def _perturb(self, probe: list[Trajectory]) -> float:
        """Adds noise until the old weights would be far over the limit, and returns the gap that they would give."""
        for size in NOISE_SIZES:
            self.learner.run(Learner.perturb, size)
            if (moved := self._gap(probe)) > min(MARGIN * self.limit, ENOUGH_MOVEMENT):
                break
        return moved

    def _diagnose(self, limit: float) -> str:
        if self._worst_gap(self._sample(self.new_prompt)) <= limit:
            return "A new prompt agrees and a cached one does not: the engine's prefix cache was not cleared."
        return (
            "Every tensor has changed, so the engine either keeps something that it derived from the old weights, or "
            "computes this model differently. Try model.dtype=float32 or rollout.engine=transformers."
        )

    def _sample(self, request: Request) -> list[list[Trajectory]]:
        groups = self.pool.generate_on_each(request, self.sampling)
        return [[Trajectory.from_sample(request.prompt_ids, sample) for sample in group] for group in groups]

    def _gap(self, group: list[Trajectory]) -> float:
        pairs = zip(group, self.learner.run(Learner.logprobs, group), strict=True)
        return fmean(abs(a - b) for t, own in pairs for a, b in zip(t.sampler_logprobs, own, strict=True))

    def _worst_gap(self, groups: list[list[Trajectory]]) -> float:
        return max(map(self._gap, groups), key=lambda gap: (math.isnan(gap), gap))

    def _describe(self, gap: float, limit: float | None = None) -> str:
        limit = limit or self.limit
        return f"differ from the learner's by {gap:.2g} on average, and the limit in {self.dtype} is {limit:.3g}"
