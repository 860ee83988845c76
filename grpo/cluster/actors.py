"""An object in a process of its own, with its output in a log file, its errors brought back, and deadlines."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.cluster.host import ASK, BUILD, Host
from grpo.cluster.placement import Resources
from grpo.cluster.runtime import check_cluster
from grpo.config.rollout import RecoverySettings
from grpo.errors import ActorError, ActorLostError

POLL_SECONDS = 0.5
START_PATIENCE = 5  # times the heartbeat's: loading a large library keeps Python from running any thread
# glibc hands a freed tensor's pages back, and the next one faults them in again. So keep them, and make them huge.
# Both hold only in the main thread's arena, and Ray runs calls on another thread.
_MALLOC = {"arena_max": 1, "hugetlb": 1, "mmap_threshold": 2**25 - 1, "trim_threshold": 2**32}
MALLOC_TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
_OUT_OF_MEMORY = ("memoryerror", "out of memory", "can't allocate memory", "cannot allocate memory")


@dataclass(frozen=True)
class ActorOptions:
    """Where and how an actor runs."""

    resources: Resources
    logs: Path
    recovery: RecoverySettings
    memory_advice: str = ""  # which settings to lower
    seat: Any = None  # in a reservation
    profile: bool = False


@dataclass(frozen=True)
class Call:
    """A call in flight. Passed to another actor, it arrives as its result, which skips the driver."""

    actor: "Actor"
    method: str
    ref: Any
    handed_over: Any = None  # what another actor gets instead, and the driver never fetches

    def result(self) -> Any:
        return gather([self])[0]


class Actor:
    """The driver's handle. The process starts at once."""

    def __init__(self, name: str, home: ActorOptions, build: Callable[..., Any] | None = None, *args: Any) -> None:
        self.name, self.home, self.log = name, home, home.logs / f"{name}.log"
        self._handle = self._start_process()
        self._pulse, self._silence = None, 0.0
        self.unfinished = 0  # samples, at its last sign of life
        if build:
            self.build(build, *args)

    def build(self, build: Callable[..., Any], *args: Any) -> Call:
        """Makes the object that calls go to."""
        self.started = self.call(BUILD, build, *args)
        return self.started

    def _start_process(self) -> Any:
        import ray

        home = self.home
        environment = {"OMP_NUM_THREADS": str(home.resources.threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        # By default an idle OpenMP thread spins for milliseconds, and two runs on the same cores starve each other.
        # With much less than this, it falls asleep between two of a layer's operations.
        environment["GOMP_SPINCOUNT"] = os.environ.get("GOMP_SPINCOUNT", "20000")
        if not home.resources.gpus:
            environment["GLIBC_TUNABLES"] = os.environ.get("GLIBC_TUNABLES", MALLOC_TUNABLES)
        options = {"num_cpus": home.resources.cpus, "num_gpus": home.resources.gpus, "scheduling_strategy": home.seat}
        # Ray would keep a record of every call, which grows for as long as the run lasts.
        host = ray.remote(concurrency_groups={"pulse": 1}, enable_task_events=False)(Host)
        placed = host.options(**options, runtime_env={"env_vars": environment})
        return placed.remote(self.log, home.profile, os.getcwd())

    def call(self, method: str, *args: Any) -> Call:
        values = [(arg.handed_over or arg.ref) if isinstance(arg, Call) else arg for arg in args]
        return Call(self, method, self._handle.call.remote(method, *values))

    def hand_over(self, method: str, *args: Any) -> Call:
        return Call(self, method, *self._handle.hand_over.options(num_returns=2).remote(method, *args))

    def ask(self, function: Callable[..., Any], *args: Any) -> Call:
        return self.call(ASK, function, *args)

    def move_to(self, home: ActorOptions) -> Call:
        """To another run's logs and deadlines. Its resources stay as they are."""
        self.home, self.log = home, home.logs / f"{self.name}.log"
        news = "comes warm from an earlier run"
        return Call(self, "log_to", self._handle.log_to.remote(self.log, home.profile, news))

    def stop(self) -> None:
        import ray

        ray.kill(self._handle)

    def overdue(self, method: str, waited: float, since_last: float) -> ActorLostError | None:
        """Asked again and again while a call is awaited."""
        import ray

        if self._pulse is None or ray.wait([self._pulse], timeout=0)[0]:
            with contextlib.suppress(ray.exceptions.RayError):  # its death is reported by the call that is awaited
                self.unfinished = ray.get(self._pulse) if self._pulse else 0
            self._pulse, self._silence = self._handle.pulse.options(concurrency_group="pulse").remote(), 0.0
        else:
            self._silence += since_last
        limits = self.home.recovery
        if self._silence > limits.heartbeat_timeout * (START_PATIENCE if method in (BUILD, ASK) else 1):
            what = f"has given no sign of life for {self._silence:.0f} s (recovery.heartbeat_timeout)"
        elif waited > limits.call_timeout:
            what = f"has not finished `{method}` after {waited:.0f} s (recovery.call_timeout)"
        else:
            return None
        return ActorLostError(f"{self.name} {what}. Its output is in {self.log}")

    def fetch(self, ref: Any) -> Any:
        """A finished call's result, or the error that stands for it."""
        import ray

        advice, self.unfinished = self.home.memory_advice, 0
        try:
            return ray.get(ref, timeout=self.home.recovery.call_timeout)
        except ray.exceptions.RayTaskError as error:
            cause = f"{type(error.cause).__name__}: {error.cause}"
            fix = f"\nIt ran out of memory. {advice}" if any(s in cause.lower() for s in _OUT_OF_MEMORY) else ""
            return ActorError(f"{self.name} failed with {cause}{fix}\nIts traceback is in {self.log}")
        except ray.exceptions.RayError as error:
            how = (
                "was ended by Ray, as memory ran out" if isinstance(error, ray.exceptions.OutOfMemoryError) else "died"
            )
            return ActorLostError(f"{self.name} {how}. Its output is in {self.log}. If it ran out of memory: {advice}")


def as_finished(calls: Sequence[Call]) -> Iterator[tuple[int, Any]]:
    """Each call's place and its result, which may be an ActorError."""
    import ray

    pending, waited = {call.ref: place for place, call in enumerate(calls)}, 0.0
    while pending:
        start = time.monotonic()
        ready, _ = ray.wait(list(pending), timeout=POLL_SECONDS)
        # Time in which the driver itself was suspended is not held against an actor.
        waited += (since_last := min(time.monotonic() - start, 2 * POLL_SECONDS))
        check_cluster()
        for ref, place in list(pending.items()):
            call = calls[place]
            result = call.actor.fetch(ref) if ref in ready else call.actor.overdue(call.method, waited, since_last)
            if ref in ready or result:
                del pending[ref]
                yield place, result


def gather(calls: Sequence[Call]) -> list[Any]:
    """The results, in order. The first failure is raised as soon as it happens."""
    results = {}
    for place, result in as_finished(calls):
        if isinstance(result, ActorError):
            raise result
        results[place] = result
    return [results[place] for place in range(len(calls))]
