"""Starting and stopping Ray, the rollout workers and the learner."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from grpo.learner.learner import Learner
from grpo.learner.records import LearnerSpec
from grpo.plan import Plan
from grpo.terminal import warn
from rollout_workers.actor import Actor, Home
from rollout_workers.cluster import local_ray
from rollout_workers.engine import ENGINES
from rollout_workers.pool import Pool

WORKER_MEMORY = "Lower rollout.kv_cache_gib, rollout.max_concurrent or rollout.workers."
LEARNER_MEMORY = (
    "Lower learner.micro_batch_tokens or learner.logit_chunk_tokens, which leave the gradient as it is. If the model "
    "itself does not fit, algorithm.kl.term=none saves its second copy."
)


def engine_key(plan: Plan) -> tuple[object, ...]:
    """All that goes into building the rollout workers. Plans that agree in it can use the same ones."""
    return plan.engine, plan.spec, plan.config.rollout.workers, plan.placement.worker


def object_store_bytes(plan: Plan) -> int:
    """Room for two copies of the weights, as Ray frees the last one only in the background."""
    return 2 * plan.model.count_parameters() * getattr(torch, plan.spec.dtype).itemsize


class Engines:
    """Lends out rollout workers. If asked to, it keeps them after a run that ended well, for the next."""

    def __init__(self, keep_warm: bool = False) -> None:
        self.keep_warm = keep_warm
        self.key: tuple[object, ...] | None = None
        self._pool: Pool | None = None

    @contextlib.contextmanager
    def lend(self, plan: Plan, logs: Path) -> Iterator[Pool]:
        home = Home(plan.placement.worker, logs, plan.config.recovery, WORKER_MEMORY)
        try:
            if self._pool and self.key == engine_key(plan):
                self._pool.move_to(home)
            else:
                self.stop()
                self._pool = Pool(ENGINES[plan.engine], plan.spec, plan.config.rollout.workers, home, warn)
                self.key = engine_key(plan)
            yield self._pool
        except BaseException:
            self.stop()
            raise
        if not self.keep_warm:
            self.stop()

    def stop(self) -> None:
        if self._pool:
            self._pool.stop()
        self._pool = self.key = None


@contextlib.contextmanager
def sampling_processes(plan: Plan, logs: Path) -> Iterator[Pool]:
    with local_ray(), Engines().lend(plan, logs) as pool:
        pool.wait_until_started()
        yield pool


@contextlib.contextmanager
def training_processes(plan: Plan, logs: Path, engines: Engines | None = None) -> Iterator[tuple[Pool, Actor]]:
    config = plan.config
    spec = LearnerSpec(
        model=plan.spec.model,
        device=plan.spec.device,
        dtype=plan.spec.dtype,
        temperature=plan.sampling.temperature,
        max_new_tokens=plan.sampling.max_new_tokens,
        max_length=plan.spec.max_length,
        algorithm=config.algorithm,
        train=config.train,
        settings=config.learner,
        reference=str(plan.reference.folder) if plan.reference else None,
        trust_remote_code=config.model.trust_remote_code,
    )
    with local_ray(object_store_bytes(plan)), (engines or Engines()).lend(plan, logs) as pool:
        learner = Actor("learner", Home(plan.placement.learner, logs, config.recovery, LEARNER_MEMORY), Learner, spec)
        try:
            learner.started.result()
            pool.wait_until_started()
            yield pool, learner
        finally:
            learner.stop()
