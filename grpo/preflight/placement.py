"""Which devices and how many threads each process gets, and how weights travel between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo.cluster.placement import Machine, Resources
from grpo.config.schema import Config
from grpo.errors import InputError
from rollout_workers.types import Transport

MIN_PROCESS_BYTES = 2**28  # less than a process takes that has only imported torch


@dataclass(frozen=True)
class Placement:
    device: str
    ranks: int  # of the learner, which an evaluation may lack
    workers: int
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

    @property
    def gpus(self) -> int:
        return round(self.ranks * self.learner.gpus + self.workers * self.worker.gpus)


def placements(config: Config, machines: Sequence[Machine], with_learner: bool, gpus: int = 0) -> list[Placement]:
    """The ways to place the run, the fastest first. There is at least one, or the run is refused.

    Where the config leaves it open, the run takes about `gpus` of the machines' GPUs, or else all of them.
    """
    if total := sum(machine.gpus for machine in machines):
        return _on_gpus(config, machines, with_learner, gpus or total)
    rollout, ranks, workers = config.rollout, (config.learner.workers or 1) * with_learner, config.rollout.workers or 1
    if not machines or machines[0].node:
        return [_on_cpu_cluster(config, machines, ranks, workers)]
    processes = ranks + workers * rollout.tensor_parallel
    if processes * MIN_PROCESS_BYTES > machines[0].memory > 0:
        raise InputError(
            f"learner.workers and rollout.workers come to {processes:,} processes, which cannot even start in this "
            f"machine's {machines[0].memory / 2**30:.0f} GiB. Lower them."
        )
    # Where sampling and learning take turns, each of the two gets every core.
    cores = machines[0].cores // (2 if ranks and config.max_staleness else 1)
    learner = config.learner.threads or max(1, cores // (ranks or 1))
    worker = rollout.threads or max(1, cores // (workers * rollout.tensor_parallel))
    return [Placement("cpu", ranks, workers, Resources(learner), Resources(worker), machines)]


def learner_alone(config: Config, machines: Sequence[Machine], gpus: int = 0) -> Placement:
    """For a warm-up that is not evaluated, and so samples nothing."""
    if not (total := sum(machine.gpus for machine in machines)):
        return replace(placements(config, machines, with_learner=True)[0], workers=0)
    if (ranks := config.learner.workers or min(gpus or total, config.train.prompts_per_step)) > total:
        raise InputError(f"learner.workers is {ranks}, and there are {total} GPUs. Lower it.")
    return _with_resources(config, machines, ranks, 0, shared=False)


def _on_cpu_cluster(config: Config, machines: Sequence[Machine], ranks: int, workers: int) -> Placement:
    """Each actor reserves its threads: by default, the most that leave room for all."""
    rollout, cores = config.rollout, [machine.cores for machine in machines]
    for threads in range(max(cores, default=1), 0, -1):
        learner, worker = config.learner.threads or threads, rollout.threads or threads
        per_worker = worker * rollout.tensor_parallel
        if _fit([learner] * ranks + [per_worker] * workers, cores):
            resources = Resources(learner, 0, learner), Resources(worker, 0, per_worker)
            return Placement("cpu", ranks, workers, *resources, machines)
    raise InputError(
        f"The learner needs {ranks} × {learner} CPUs and the rollout workers {workers} × {per_worker}, and the "
        f"cluster's nodes have {', '.join(map(str, cores)) or 'none'}. Lower their workers or threads, or add a node."
    )


def _on_gpus(config: Config, machines: Sequence[Machine], with_learner: bool, gpus: int) -> list[Placement]:
    has, per_worker = [machine.gpus for machine in machines], config.rollout.tensor_parallel
    asked = config.cluster.share_gpus if with_learner else False
    given = {config.learner.workers, config.rollout.workers} - {None}
    can_share = len(given) < 2 and per_worker == 1
    if asked and not can_share:
        raise InputError(
            "cluster.share_gpus puts one learner rank and one rollout worker on each GPU. Make learner.workers and "
            "rollout.workers equal, with rollout.tensor_parallel=1, or remove it."
        )
    ranks, workers = _divided(config, has, with_learner, gpus)
    pairs = config.learner.workers or config.rollout.workers or min(gpus, *_most_fed(config))
    apart = not asked and _fit([1] * ranks + [per_worker] * workers, has)
    shared = can_share and asked is not False and pairs <= sum(has)
    if shared and config.max_staleness and not apart:
        raise InputError(
            "max_staleness lets sampling and learning run at once, and on shared GPUs they must take turns. Remove it, "
            "or give each side its own: lower learner.workers and rollout.workers, and unset cluster.share_gpus."
        )
    found = [_with_resources(config, machines, ranks, workers, shared=False)] * apart
    found += [_with_resources(config, machines, pairs, pairs, shared=True)] * (shared and not config.max_staleness)
    if not found:
        shared = can_share and asked is not False
        ranks, workers = (pairs, pairs) if shared else (ranks, workers)
        wanted = [f"learner.workers={ranks}"] * bool(ranks) + [f"rollout.workers={workers}"]
        wanted += [f"rollout.tensor_parallel={per_worker}, within one machine"] * (per_worker > 1)
        there = f"{machines[0].name} has {has[0]}" if len(has) == 1 else f"the nodes have {', '.join(map(str, has))}"
        raise InputError(
            f"The run needs {ranks if shared else ranks + workers * per_worker} GPUs ({', '.join(wanted)}), and "
            f"{there}. Lower these. With as many learner ranks as rollout workers, the two can share each GPU."
        )
    # The two phases take turns, so a shared GPU counts in both. Of equals, GPUs that are not shared move no memory.
    return sorted(found, key=lambda each: (each.gpus > gpus, -(each.ranks + each.workers)))


def _most_fed(config: Config) -> tuple[int, int]:
    """The most ranks and workers that a batch has work for. A group goes to one worker, but ranks can split it."""
    prompts = config.train.prompts_per_step
    return min(prompts, prompts // config.train.minibatches * config.rollout.group_size), prompts


def _divided(config: Config, has: list[int], with_learner: bool, gpus: int) -> tuple[int, int]:
    """The ranks and workers if each has GPUs of its own. A side that the config leaves open gets half, or the rest."""
    per_worker, (most_ranks, most_workers) = config.rollout.tensor_parallel, _most_fed(config)
    ranks = config.learner.workers if with_learner else 0
    for_workers = gpus - (min(gpus // 2, most_ranks) if ranks is None else ranks)
    within_machines = sum(count // per_worker for count in has)
    workers = config.rollout.workers or max(1, min(for_workers // per_worker, within_machines, most_workers))
    return max(1, min(gpus - workers * per_worker, most_ranks)) if ranks is None else ranks, workers


def _with_resources(config: Config, machines: Sequence[Machine], ranks: int, workers: int, shared: bool) -> Placement:
    per_worker = config.rollout.tensor_parallel
    used = ranks if shared else ranks + workers * per_worker
    threads = max(1, min(machine.cores // min(machine.gpus, used) for machine in machines))
    learner = Resources(config.learner.threads or threads, 0.5 if shared else 1)
    worker = Resources(config.rollout.threads or threads, 0.5 if shared else per_worker)
    return Placement("cuda", ranks, workers, learner, worker, machines, shared)


def _fit(needs: list[int], capacities: list[int]) -> bool:
    """Whether each need fits within one machine. The largest is placed first, where it leaves the least."""
    capacities = list(capacities)
    for need in sorted(needs, reverse=True):
        if (tightest := min((free for free in capacities if free >= need), default=math.inf)) == math.inf:
            return False
        capacities[capacities.index(int(tightest))] -= need
    return True


def with_transports(config: Config, found: Sequence[Placement], engine: str) -> list[tuple[Placement, Transport]]:
    """Those of the placements that allow `sync.transport`, each with the transport that it would use."""

    def fastest(placement: Placement) -> Transport:
        if placement.shares_gpus:
            return "cuda-ipc"
        return "nccl" if placement.device == "cuda" and engine == "vllm" else "object-store"

    wanted = config.sync.transport
    if wanted == "auto":
        return [(each, fastest(each)) for each in found]
    if possible := [each for each in found if wanted in ("object-store", fastest(each))]:
        return [(each, wanted) for each in possible]
    needs = "GPUs that the learner and the workers share" if wanted == "cuda-ipc" else "vLLM on GPUs of its own"
    raise InputError(f"sync.transport={wanted} needs {needs}. Remove it, and this run will use {fastest(found[0])}.")
