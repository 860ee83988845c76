"""Reserves room for actors on a Ray cluster."""

import math
import time
from dataclasses import dataclass
from typing import Any

from grpo.errors import ActorError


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
