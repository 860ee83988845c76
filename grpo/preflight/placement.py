"""Which devices and how many threads each process gets, and how weights travel between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from grpo.cluster.placement import Machine, Resources
from grpo.config.schema import Config
from grpo.errors import InputError
from rollout_workers.types import Transport

MIN_PROCESS_BYTES = 2**28  # less than a process takes that has only imported torch


@dataclass(frozen=True)
class Placement:
    device: str
    learner: Resources  # of each rank
    worker: Resources
    machines: Sequence[Machine]
    shares_gpus: bool = False

    @property
    def is_cluster(self) -> bool:
        return self.machines[0].node is not None

    @property
    def gpu_memory(self) -> int:
        return min(machine.gpu_memory for machine in self.machines)


def place(config: Config, machines: Sequence[Machine], with_learner: bool) -> Placement:
    ranks = config.learner.workers if with_learner else 0
    if any(machine.gpus for machine in machines):
        return _on_gpus(config, machines, ranks)
    if not machines or machines[0].node:
        return _on_cpu_cluster(config, machines, ranks)
    processes = ranks + config.rollout.workers * config.rollout.tensor_parallel
    if processes * MIN_PROCESS_BYTES > machines[0].memory > 0:
        raise InputError(
            f"learner.workers and rollout.workers come to {processes:,} processes, which cannot even start in this "
            f"machine's {machines[0].memory / 2**30:.0f} GiB. Lower them."
        )
    # Where sampling and learning take turns, each of the two gets every core.
    cores, rollout = machines[0].cores // (2 if ranks and config.max_staleness else 1), config.rollout
    learner = config.learner.threads or max(1, cores // config.learner.workers)
    worker = rollout.threads or max(1, cores // (rollout.workers * rollout.tensor_parallel))
    return Placement("cpu", Resources(learner), Resources(worker), machines)


def _on_cpu_cluster(config: Config, machines: Sequence[Machine], ranks: int) -> Placement:
    """Each actor reserves its threads: by default, the most that leave room for all."""
    rollout, cores = config.rollout, [machine.cores for machine in machines]
    for threads in range(max(cores, default=1), 0, -1):
        learner, worker = config.learner.threads or threads, rollout.threads or threads
        per_worker = worker * rollout.tensor_parallel
        if _fit([learner] * ranks + [per_worker] * rollout.workers, cores):
            return Placement("cpu", Resources(learner, 0, learner), Resources(worker, 0, per_worker), machines)
    raise InputError(
        f"The learner needs {ranks} × {learner} CPUs and the rollout workers {rollout.workers} × {per_worker}, and the "
        f"cluster's nodes have {', '.join(map(str, cores)) or 'none'}. Lower their workers or threads, or add a node."
    )


def _on_gpus(config: Config, machines: Sequence[Machine], ranks: int) -> Placement:
    workers, per_worker, asked = config.rollout.workers, config.rollout.tensor_parallel, config.cluster.share_gpus
    gpus, can_share = [machine.gpus for machine in machines], ranks == workers and per_worker == 1
    if ranks and asked and not can_share:
        raise InputError(
            "cluster.share_gpus puts one learner rank and one rollout worker on each GPU. Make learner.workers and "
            "rollout.workers equal, with rollout.tensor_parallel=1, or remove it."
        )
    apart = _fit([1] * ranks + [per_worker] * workers, gpus)
    shared = can_share and (not apart if asked is None else asked)
    if shared and config.max_staleness:
        raise InputError(
            "max_staleness lets sampling and learning run at once, and on shared GPUs they must take turns. Remove it, "
            "or give each side its own: lower learner.workers and rollout.workers, and unset cluster.share_gpus."
        )
    if not (ranks <= sum(gpus) if shared else apart):
        wanted = [f"learner.workers={ranks}"] * bool(ranks) + [f"rollout.workers={workers}"]
        wanted += [f"rollout.tensor_parallel={per_worker}, within one machine"] * (per_worker > 1)
        has = f"{machines[0].name} has {gpus[0]}" if len(gpus) == 1 else f"the nodes have {', '.join(map(str, gpus))}"
        raise InputError(
            f"The run needs {ranks if shared else ranks + workers * per_worker} GPUs ({', '.join(wanted)}), and {has}. "
            "Lower these. With as many learner ranks as rollout workers, the two can share each GPU."
        )
    used = ranks if shared else ranks + workers * per_worker
    threads = max(1, min(machine.cores // min(machine.gpus, used) for machine in machines))
    learner = Resources(config.learner.threads or threads, 0.5 if shared else 1)
    worker = Resources(config.rollout.threads or threads, 0.5 if shared else per_worker)
    return Placement("cuda", learner, worker, machines, shared)


def _fit(needs: list[int], capacities: list[int]) -> bool:
    """Whether each need fits within one machine. The largest is placed first, where it leaves the least."""
    capacities = list(capacities)
    for need in sorted(needs, reverse=True):
        if (tightest := min((free for free in capacities if free >= need), default=math.inf)) == math.inf:
            return False
        capacities[capacities.index(int(tightest))] -= need
    return True


def choose_transport(config: Config, placement: Placement, engine: str) -> Transport:
    best: Transport = "object-store"
    if placement.shares_gpus:
        best = "cuda-ipc"
    elif placement.device == "cuda" and engine == "vllm":
        best = "nccl"
    wanted = config.sync.transport
    if wanted not in ("auto", "object-store", best):
        needs = "GPUs that the learner and the workers share" if wanted == "cuda-ipc" else "vLLM on GPUs of its own"
        raise InputError(f"sync.transport={wanted} needs {needs}. Remove it, and this run will use {best}.")
    return best if wanted == "auto" else wanted
