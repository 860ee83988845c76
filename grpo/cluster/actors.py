"""Ray actors with typed calls, a log file each, and deadlines, so that no wait lasts for ever."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from grpo.cluster.fork_server import forking
from grpo.cluster.host import Heartbeat, Host
from grpo.cluster.placement import Resources
from grpo.cluster.runtime import check_cluster
from grpo.config.rollout import RecoverySettings
from grpo.errors import ActorError, ActorLostError

T = TypeVar("T")  # the object in an actor
P = ParamSpec("P")
R = TypeVar("R")

POLL_SECONDS = 0.5
START_PATIENCE = 5  # times the heartbeat's timeout, as loading a large library keeps Python from running any thread
# glibc hands a freed tensor's pages back, and the next one faults them in again. So keep them, and make them huge.
# These settings affect only glibc's main arena, and Ray runs calls on another thread. Hence the single arena.
_MALLOC = {"arena_max": 1, "hugetlb": 1, "mmap_threshold": 2**25 - 1, "trim_threshold": 2**32}
MALLOC_TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
_OUT_OF_MEMORY = ("memoryerror", "out of memory", "can't allocate memory", "cannot allocate memory")


def actor_environment(resources: Resources) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": str(resources.threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    # By default an idle OpenMP thread spins for milliseconds, and two runs on the same cores starve each other.
    # With much less than this, it falls asleep between two of a layer's operations.
    environment["GOMP_SPINCOUNT"] = os.environ.get("GOMP_SPINCOUNT", "20000")
    if not resources.gpus:
        environment["GLIBC_TUNABLES"] = os.environ.get("GLIBC_TUNABLES", MALLOC_TUNABLES)
    return environment


@dataclass(frozen=True)
class ActorOptions:
    resources: Resources
    logs: Path
    recovery: RecoverySettings
    memory_advice: str = ""  # tells the user which settings to lower if the actor runs out of memory
    profile: bool = False


@dataclass(frozen=True)
class Call(Generic[R]):
    """A remote call that has been started."""

    actor: "Actor[Any]"
    name: str
    ref: Any
    may_import: bool = False  # so its heartbeat may be late
    start: float = field(default_factory=time.monotonic)

    def result(self) -> R:
        return gather([self])[0]


class Actor(Generic[T]):
    """The driver's handle on an object in another process. The process starts at once, and `build` makes the object.

    A call names the method itself, as in `worker.call(Engine.generate, requests, sampling)`, so mypy checks it.
    """

    def __init__(self, name: str, options: ActorOptions, scheduling_strategy: Any = None) -> None:
        self.name, self.options = name, options
        self._handle = self._start_process(scheduling_strategy)
        self._heartbeat, self._silent_seconds = None, 0.0
        self._progress, self._stalled_seconds, self._last_check = 0, 0.0, 0.0
        self.unfinished = 0  # the work that was left at its last heartbeat

    @property
    def log(self) -> Path:
        return self.options.logs / f"{self.name}.log"

    def build(self, factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Call[None]:
        self.started = Call[None](self, "__init__", self._handle.build.remote(factory, *args, **kwargs), True)
        return self.started

    def call(self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        return Call(self, method.__name__, self._handle.call.remote(method.__name__, *args, **kwargs))

    def call_by_reference(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> tuple[Call[None], R]:
        """Returns the call, and a reference to its result that is good only as an argument of another remote call.

        Ray puts the result in the reference's place, without passing it through the driver.
        """
        done, result = self._handle.call_by_reference.options(num_returns=2).remote(method.__name__, *args, **kwargs)
        return Call(self, method.__name__, done), result

    def run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Calls a plain function in the actor's process."""
        return Call(self, function.__name__, self._handle.run.remote(function, *args, **kwargs), True)

    def reuse(self, options: ActorOptions) -> Call[None]:
        """Switches to another run's logs and deadlines. The actor's resources stay as they are."""
        self.options = options
        event = "comes warm from an earlier run"
        return Call(self, "log_to", self._handle.log_to.remote(self.log, options.profile, event))

    def stop(self) -> None:
        import ray

        ray.kill(self._handle)

    def _start_process(self, scheduling_strategy: Any) -> Any:
        import ray

        resources = self.options.resources
        environment = actor_environment(resources)
        fork = forking(environment)
        # With task events, Ray would keep a record of every call, which grows for as long as the run lasts.
        host = ray.remote(concurrency_groups={"heartbeat": 1}, enable_task_events=False)(Host)
        return host.options(
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            scheduling_strategy=scheduling_strategy,
            runtime_env={"env_vars": environment, **fork},
        ).remote(self.log, self.options.profile, os.getcwd(), bool(fork))

    def check_deadlines(self, call: Call[Any]) -> ActorLostError | None:
        """Returns an error if the actor has stopped answering heartbeats, or if its call has stopped advancing.

        However often it is called, it turns to Ray only once in `POLL_SECONDS`, and never for a shorter call.
        """
        import ray

        now = time.monotonic()
        # Time in which the driver itself was suspended is not held against an actor.
        since_last_check = min(now - max(call.start, self._last_check), 2 * POLL_SECONDS)
        if since_last_check < POLL_SECONDS:
            return None
        self._last_check = now
        self._stalled_seconds += since_last_check
        if self._heartbeat is None or ray.wait([self._heartbeat], timeout=0)[0]:
            with contextlib.suppress(ray.exceptions.RayError):  # its death is reported by the call that is awaited
                beat = ray.get(self._heartbeat) if self._heartbeat else Heartbeat(0, 0)
                if beat.progress != self._progress:
                    self._stalled_seconds = 0.0
                self._progress, self.unfinished = beat
            self._heartbeat = self._handle.heartbeat.options(concurrency_group="heartbeat").remote()
            self._silent_seconds = 0.0
        else:
            self._silent_seconds += since_last_check
        limits = self.options.recovery
        if self._silent_seconds > limits.heartbeat_timeout * (START_PATIENCE if call.may_import else 1):
            what = f"has given no sign of life for {self._silent_seconds:.0f} s (recovery.heartbeat_timeout)"
        elif self._stalled_seconds > limits.call_timeout:
            what = f"has made no progress in `{call.name}` for {self._stalled_seconds:.0f} s (recovery.call_timeout)"
        else:
            return None
        return ActorLostError(f"{self.name} {what}. Its output is in {self.log}")

    def fetch(self, call: Call[R]) -> R | ActorError:
        """Returns a finished call's result, or an error that explains its failure to the user."""
        import ray

        advice, self.unfinished, self._stalled_seconds = self.options.memory_advice, 0, 0.0
        try:
            return ray.get(call.ref, timeout=self.options.recovery.call_timeout)
        except ray.exceptions.RayTaskError as error:
            cause = str(error.cause) if isinstance(error.cause, ActorError) else repr(error.cause)
            fix = f"\nIt ran out of memory. {advice}" if any(s in cause.lower() for s in _OUT_OF_MEMORY) else ""
            return ActorError(f"{self.name} failed with {cause}{fix}\nIts traceback is in {self.log}")
        except ray.exceptions.RayError as error:
            killed = isinstance(error, ray.exceptions.OutOfMemoryError)
            how = "was ended by Ray, as memory ran out" if killed else "died"
            return ActorLostError(f"{self.name} {how}. Its output is in {self.log}. If it ran out of memory: {advice}")


Outcomes = dict[Call[R], R | ActorError]  # the result or the error of each call that has ended or missed a deadline


def as_completed(calls: Sequence[Call[R]]) -> Iterator[tuple[Call[R], R | ActorError]]:
    """Yields each call with its outcome: at once when the last has ended, and otherwise within `POLL_SECONDS`.

    Waking up for each call, and looking at all the others then, would cost the square of their number.
    """
    while calls:
        outcomes = _poll(calls, len(calls))
        # The loss of an actor comes first, as it may be why the others have failed.
        yield from sorted(outcomes.items(), key=lambda item: not isinstance(item[1], ActorLostError))
        calls = [call for call in calls if call not in outcomes]


def first_completed(calls: Sequence[Call[R]]) -> Outcomes[R]:
    """Waits for one of the calls, and returns the outcomes of all that have one by then."""
    while not (outcomes := _poll(calls, 1)):
        pass
    return outcomes


def _poll(calls: Sequence[Call[R]], awaited: int) -> Outcomes[R]:
    import ray

    refs = [call.ref for call in calls]
    ray.wait(refs, num_returns=awaited, timeout=POLL_SECONDS)
    ready = set(ray.wait(refs, num_returns=len(refs), timeout=0)[0])
    check_cluster()
    outcomes: Outcomes[R] = {}
    for call in calls:
        if call.ref in ready:
            outcomes[call] = call.actor.fetch(call)
        elif error := call.actor.check_deadlines(call):
            outcomes[call] = error
    return outcomes


def gather(calls: Sequence[Call[R]]) -> list[R]:
    """Returns the results in order. The first failure is raised without waiting for the other calls."""
    results = {}
    for call, result in as_completed(calls):
        if isinstance(result, ActorError):
            raise result
        results[call] = result
    return [results[call] for call in calls]
