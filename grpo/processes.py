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


@contextlib.contextmanager
def _pool(plan: Plan, logs: Path, object_store_bytes: int) -> Iterator[Pool]:
    with local_ray(object_store_bytes):
        home = Home(plan.placement.worker, logs, plan.config.recovery, WORKER_MEMORY)
        pool = Pool(ENGINES[plan.engine], plan.spec, plan.config.rollout.workers, home, warn)
        try:
            yield pool
        finally:
            pool.stop()


@contextlib.contextmanager
def sampling_processes(plan: Plan, logs: Path) -> Iterator[Pool]:
    with _pool(plan, logs, object_store_bytes=0) as pool:
        pool.wait_until_started()
        yield pool


@contextlib.contextmanager
def training_processes(plan: Plan, logs: Path) -> Iterator[tuple[Pool, Actor]]:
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
    # Room for two copies of the weights, as Ray frees the last one only in the background.
    with _pool(plan, logs, 2 * plan.model.count_parameters() * getattr(torch, spec.dtype).itemsize) as pool:
        learner = Actor("learner", Home(plan.placement.learner, logs, config.recovery, LEARNER_MEMORY), Learner, spec)
        try:
            learner.started.result()
            pool.wait_until_started()
            yield pool, learner
        finally:
            learner.stop()
