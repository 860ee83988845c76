"""An object in a process of its own, with its output in a log file and its errors brought back."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout_workers.errors import ActorError


@dataclass(frozen=True)
class Resources:
    threads: int
    gpus: float = 0


@dataclass(frozen=True)
class Call:
    """A call in flight. Passed to another actor, it arrives as its result, which skips the driver."""

    actor: "Actor"
    ref: Any

    def result(self) -> Any:
        return gather([self])[0]


class _Host:
    """The part that runs in the actor's process."""

    def __init__(self, log: str, folder: str) -> None:
        os.chdir(folder)
        with open(log, "a") as file:
            for descriptor in {1, 2, sys.stdout.fileno(), sys.stderr.fileno()}:
                os.dup2(file.fileno(), descriptor)
        self.target: Any = None

    def call(self, method: str, *args: Any) -> Any:
        try:
            if self.target is not None:
                return getattr(self.target, method)(*args)
            build, *arguments = args
            self.target = build(*arguments)
            return None
        except Exception:
            traceback.print_exc()
            raise
        finally:
            sys.stdout.flush()
            sys.stderr.flush()


class Actor:
    """The driver's handle. Building starts at once, and `started` ends when it has."""

    def __init__(self, name: str, resources: Resources, logs: Path, build: Callable[..., Any], *args: Any) -> None:
        import ray

        self.name, self.log = name, logs / f"{name}.log"
        # The phases of a step take turns on the cores, so an actor gets threads and reserves no CPUs.
        environment = {"OMP_NUM_THREADS": str(resources.threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        options = {"num_cpus": 0, "num_gpus": resources.gpus, "runtime_env": {"env_vars": environment}}
        self._handle = ray.remote(_Host).options(**options).remote(str(self.log), os.getcwd())
        self.started = self.call("__init__", build, *args)

    def call(self, method: str, *args: Any) -> Call:
        values = [arg.ref if isinstance(arg, Call) else arg for arg in args]
        return Call(self, self._handle.call.remote(method, *values))

    def stop(self) -> None:
        import ray

        ray.kill(self._handle)


def gather(calls: Sequence[Call]) -> list[Any]:
    """The results, in order. The first failure is raised as soon as it happens."""
    import ray

    pending = {call.ref: call for call in calls}
    results = {}
    while pending:
        (ref,), _ = ray.wait(list(pending))
        actor = pending.pop(ref).actor
        try:
            results[ref] = ray.get(ref)
        except ray.exceptions.RayTaskError as error:
            cause = f"{type(error.cause).__name__}: {error.cause}"
            raise ActorError(f"{actor.name} failed with {cause}\nIts traceback is in {actor.log}") from error
        except ray.exceptions.RayError as error:
            raise ActorError(f"{actor.name} died: {error}\nIts output is in {actor.log}") from error
    return [results[call.ref] for call in calls]
