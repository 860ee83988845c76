"""Which device and how many threads each process gets."""

import os
from dataclasses import dataclass

import torch

from grpo.errors import InputError
from rollout_workers.actor import Resources


@dataclass(frozen=True)
class Placement:
    device: str
    learner: Resources
    worker: Resources

    def with_threads(self, learner: int | None, worker: int | None) -> "Placement":
        def resized(resources: Resources, threads: int | None) -> Resources:
            return Resources(threads or resources.threads, resources.gpus)

        return Placement(self.device, resized(self.learner, learner), resized(self.worker, worker))


def usable_cores() -> int:
    """`OMP_NUM_THREADS`, or torch's own count of the physical cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, torch.get_num_threads())


def place(workers: int, with_learner: bool, gpus: int, cores: int) -> Placement:
    """Sampling and learning take turns, so each of the two gets every core."""
    share = max(1, cores // workers)
    if gpus == 0:
        return Placement("cpu", Resources(cores), Resources(share))
    needed = workers + with_learner
    if gpus < needed and workers > 1:
        raise InputError(
            f"rollout.workers={workers} needs {needed} GPUs, and this machine has {gpus}. "
            f"Set rollout.workers={max(1, gpus - with_learner)}."
        )
    each = 1 if gpus >= needed else 0.5  # a single GPU is shared
    return Placement("cuda", Resources(cores, each), Resources(share, each))
