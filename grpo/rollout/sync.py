"""Sends the learner's weights to the rollout workers, and proves that they arrived.

Weights travel in buckets of a few layers, none of which passes through the driver. The proof is the gap: the mean
absolute difference between the sampler's log-probs and the learner's on the same tokens. It is measured on each batch,
and on a probe, which is a few samples from a fixed random prompt.
"""

import contextlib
import math
import random
from collections.abc import Iterable, Iterator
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

GAP_LIMITS = {"float32": 1e-3, "bfloat16": 0.1}
PROBE_SAMPLES = 4
PROBE_TOKENS = 8
PROBE_LENGTH = 65 + PROBE_TOKENS  # so that the prompt fills two blocks of vLLM's prefix cache
PERTURBED_VERSION = -1
NOISE_SIZES = (0.05, 0.15, 0.5, 1.5, 5.0, 15.0)  # an adapter is a product of two matrices, and needs the larger ones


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


class SyncCheck:
    def __init__(self, sync: WeightSync, max_gap: float | None, temperature: float, vocabulary: int) -> None:
        self.sync, self.pool, self.learner = sync, sync.pool, sync.learner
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
        """Adds noise to every weight, syncs, compares log-probs, and restores the weights.

        A real update is often too small for a missed sync to show in that step's gap. This change is large enough.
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
        self._perturb(probes[0])
        self.sync.push(PERTURBED_VERSION)
        if not (gap := self.probe_gap()) <= self.limit:
            raise RunError(f"The weight sync's self-test failed: log-probs {self._describe(gap)}. {self._diagnose()}")
        self.learner.run(Learner.restore)
        self.push_and_probe(0, "The weight sync's self-test failed: the first sync worked, but not the second.")

    def _perturb(self, probe: list[Trajectory]) -> None:
        """Adds noise until the old weights would give three times the limit, counting the limit as 0.1 at most."""
        for size in NOISE_SIZES:
            self.learner.run(Learner.perturb, size)
            if self._gap(probe) > 3 * min(self.limit, GAP_LIMITS["bfloat16"]):
                return

    def _diagnose(self) -> str:
        uncached = self._sample(self.new_prompt)
        if self._worst_gap(uncached) <= self.limit:
            return "A new prompt agrees and a cached one does not: the engine's prefix cache was not cleared."
        self.learner.run(Learner.restore)
        if min(map(self._gap, uncached)) <= self.limit:
            return "The engine still samples from the old weights: it loaded none of the new ones."
        return (
            "The engine has some of the new weights, but not all. The likely cause is a stale output head: "
            f"look for weights that were not loaded in {self.pool.workers[0].log}."
        )

    def _sample(self, request: Request) -> list[list[Trajectory]]:
        groups = self.pool.generate_on_each(request, self.sampling)
        return [[Trajectory.from_sample(request.prompt_ids, sample) for sample in group] for group in groups]

    def _gap(self, group: list[Trajectory]) -> float:
        pairs = zip(group, self.learner.run(Learner.logprobs, group), strict=True)
        return fmean(abs(a - b) for t, own in pairs for a, b in zip(t.sampler_logprobs, own, strict=True))

    def _worst_gap(self, groups: list[list[Trajectory]]) -> float:
        return max(map(self._gap, groups), key=lambda gap: (math.isnan(gap), gap))

    def _describe(self, gap: float) -> str:
        return f"differ from the learner's by {gap:.2g} on average, and the limit in {self.dtype} is {self.limit:g}"
