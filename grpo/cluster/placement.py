"""Finds out what this machine or each node of a cluster has, and reserves room there for actors."""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from grpo.cluster import compat
from grpo.errors import ActorError, ClusterError


@dataclass(frozen=True)
class Machine:
    name: str
    cores: int
    memory: int
    gpus: int = 0
    gpu_name: str = ""
    gpu_memory: int = 0
    has_bfloat16: bool = False
    node: str | None = None  # Ray's id, on a cluster


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """`OMP_NUM_THREADS`, or torch's own count of the physical cores that this process may use."""
    import torch

    return min(allowed_cores(), torch.get_num_threads())


def this_machine() -> Machine:
    import torch

    machine = Machine("this machine", usable_cores(), psutil.virtual_memory().total)
    if gpus := torch.cuda.device_count():
        gpu = torch.cuda.get_device_properties(0)
        return replace(machine, gpus=gpus, gpu_name=gpu.name, gpu_memory=gpu.total_memory, has_bfloat16=gpu.major >= 8)
    return machine


def cluster_machines(seconds: float) -> list[Machine]:
    """The nodes that could take an actor: those with GPUs, if there are any."""
    import ray

    machines = []
    for node in sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"]):
        has = {name: int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory", "object_store_memory")}
        memory = has["memory"] + has["object_store_memory"]
        machines.append(Machine(node["NodeManagerAddress"], has["CPU"], memory, has["GPU"], node=node["NodeID"]))
    if with_gpus := [machine for machine in machines if machine.gpus]:
        found = on_each_node(with_gpus, compat.gpu_query(), seconds)
        return [replace(machine, **gpu) for machine, gpu in zip(with_gpus, found, strict=True)]
    return [machine for machine in machines if machine.cores]


def free_gpus() -> int:
    import ray

    return int(ray.available_resources().get("GPU", 0))


def check_nodes(machines: Sequence[Machine], files: dict[Path, str], versions: dict[str, str], seconds: float) -> None:
    """Each node must have these packages and see these files. `files` also says what to tell the user if not."""
    sizes = {str(path): path.stat().st_size for path in files}

    def look() -> tuple[dict[str, int], dict[str, str]]:
        from importlib import metadata

        installed = {name: found.version for name in versions for found in metadata.distributions(name=name)}
        return {path: os.path.getsize(path) for path in sizes if os.path.isfile(path)}, installed

    for machine, (seen, installed) in zip(machines, on_each_node(machines, look, seconds), strict=True):
        for name, version in versions.items():
            # What follows a plus is the build, and a head without a GPU may have another.
            if installed.get(name, "").partition("+")[0] != version.partition("+")[0]:
                raise ClusterError(
                    f"The node {machine.name} has {name} {installed.get(name, 'not installed')}, and this one has "
                    f"{version}. Start Ray on every node from the same environment."
                )
        for path, complaint in files.items():
            if seen.get(str(path)) != sizes[str(path)]:
                raise ClusterError(f"The node {machine.name} {complaint}")


def on_each_node(machines: Sequence[Machine], function: Callable[[], Any], seconds: float) -> list[Any]:
    """`function` must be a nested one, which travels as code, and so runs on a node that lacks this package."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0)(function)
    pins = [NodeAffinitySchedulingStrategy(machine.node, soft=False) for machine in machines]
    results = []
    for machine, call in zip(machines, [task.options(scheduling_strategy=s).remote() for s in pins], strict=True):
        try:
            results.append(ray.get(call, timeout=seconds))
        except ray.exceptions.RayError as error:
            raise ClusterError(f"The node {machine.name} cannot be asked what it has: {error}") from error
    return results


@dataclass(frozen=True)
class Resources:
    """What one actor gets."""

    threads: int
    gpus: float = 0
    cpus: int = 0  # to reserve. On one machine none are reserved, as the phases of a step take turns on the cores.


class PlacementGroup:
    """Room for `count` actors, on as few nodes as possible. Half a GPU reserves a whole one, to be shared."""

    def __init__(self, resources: Resources, count: int = 1) -> None:
        import ray

        amounts = {"CPU": resources.cpus, "GPU": math.ceil(resources.gpus)}
        self.bundles = [{name: amount for name, amount in amounts.items() if amount}] * count
        self.group = ray.util.placement_group(self.bundles, strategy="PACK") if any(self.bundles) else None

    def is_ready(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.group and not self.group.wait(0.5):
            if time.monotonic() > deadline:
                return False
        return True

    def wait(self, who: str, seconds: float) -> None:
        import ray

        if not self.is_ready(seconds):
            needed = " and ".join(f"{amount} {name}" for name, amount in self.bundles[0].items())
            free = " and ".join(f"{ray.available_resources().get(name, 0):g} {name}" for name in self.bundles[0])
            raise ActorError(
                f"After {seconds:g} s (recovery.placement_timeout), Ray has found no room for {who}, which needs "
                f"{len(self.bundles)} × {needed}. Free: {free}. Wait for other jobs to end, or ask for fewer workers."
            )

    def scheduling_strategy(self, bundle: int = 0) -> Any:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        return self.group and PlacementGroupSchedulingStrategy(self.group, bundle)

    def release(self) -> None:
        import ray

        if self.group:
            ray.util.remove_placement_group(self.group)
        self.group = None
