"""Starting and stopping Ray, the rollout workers and the learner."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from grpo.learner.learner import Learner
from grpo.learner.records import LearnerSpec
from grpo.plan import Plan
from rollout_workers.actor import Actor, gather
from rollout_workers.cluster import local_ray
from rollout_workers.engine import ENGINES
from rollout_workers.pool import Pool


@contextlib.contextmanager
def _pool(plan: Plan, logs: Path, object_store_bytes: int) -> Iterator[Pool]:
    with local_ray(object_store_bytes), contextlib.ExitStack() as stack:
        pool = Pool(ENGINES[plan.engine], plan.spec, plan.config.rollout.workers, plan.placement.worker, logs)
        for actor in pool.actors:
            stack.callback(actor.stop)
        yield pool


@contextlib.contextmanager
def sampling_processes(plan: Plan, logs: Path) -> Iterator[Pool]:
    with _pool(plan, logs, object_store_bytes=0) as pool:
        gather([actor.started for actor in pool.actors])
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
    )
    # Room for two copies of the weights, as Ray frees the last one only in the background.
    with _pool(plan, logs, 2 * plan.model.count_parameters() * getattr(torch, spec.dtype).itemsize) as pool:
        learner = Actor("learner", plan.placement.learner, logs, Learner, spec)
        try:
            gather([actor.started for actor in [learner, *pool.actors]])
            yield pool, learner
        finally:
            learner.stop()
