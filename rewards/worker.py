"""The program of a reward process, which loads one reward and answers calls until it is killed.

Only built-in types cross the connection, as the name `rewards` may belong to the user's own module in here.

A process is replaced after each time-out or crash, so it must start fast. It never imports `rewards.settings`, which
brings pydantic, and the slow imports that few processes need are made where they are used.
"""

import contextlib
import importlib
import importlib.util
import inspect
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rewards.environments.snapshots import restore
from rewards.forms import FORM_BY_PARAMETER, SampleForm, form_of
from rewards.importing import find_function, release_package_name, with_variables
from rewards.records import BUSY_STATUSES, OutageError, Outcome, Progress, RewardInput, RewardSetupError

# A function that asks for one of these scores completions, and so is no factory.
_COMPLETION_PARAMETERS = {"completion", "completion_ids", "finished", "without_reasoning", *FORM_BY_PARAMETER}


def main(channel: int, driver_pipe: int) -> None:
    run_process(_serve, channel, driver_pipe)


def run_process(serve: Callable[[Connection], None], channel: int, driver_pipe: int) -> None:
    """Takes the file descriptors of the connection, and of a pipe that closes when the driver ends."""
    _start_watchdog(channel, driver_pipe)
    os.set_inheritable(channel, False)
    for stream in (sys.stdout, sys.stderr):  # whole lines, as a reward's processes all write to one place
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    with contextlib.suppress(EOFError, ConnectionError):  # the driver is gone
        serve(Connection(channel))


def _serve(connection: Connection) -> None:
    request = connection.recv()
    sys.path[:] = request["path"]
    if request["has_environments"] and request["kind"] != "built-in":
        from rewards.environments import stand_ins

        stand_ins.install()  # the reward may share a file with the tools, or be given a copy of an agent
    try:
        form = form_of(load_reward(request["kind"], request["source"], request["arguments"]), request["form"])
        signature = form.signature()
    except BaseException as error:
        reply(connection, why_not_loaded(error))
        return
    limit_memory(request["memory"])
    reply(connection, vars(signature))
    while True:
        task, items, progress = connection.recv()
        if task == "readable":
            outcomes = [Outcome(float(form.function.readable(gold))) for gold in items]  # type: ignore[attr-defined]
        else:
            samples = [RewardInput(**item) for item in items]
            outcomes = _score(form, samples, Progress(**progress), request["timeout"])
        reply(connection, [vars(outcome) for outcome in outcomes])


def reply(connection: Connection, message: object) -> None:
    for stream in (sys.stdout, sys.stderr):  # once it has its answer, the driver may kill this process
        with contextlib.suppress(ValueError, AttributeError):  # the reward has closed or replaced it
            stream.flush()
    connection.send(message)


def _start_watchdog(channel: int, driver_pipe: int) -> None:
    """Ends this process, and all that it has started, when the driver is gone.

    The watchdog is a process and not a thread, as a reward that hangs in big-number arithmetic never lets a thread run.
    """
    if os.fork() == 0:
        os.close(channel)
        os.read(driver_pipe, 1)
        kill_process_tree(os.getpgrp())
    os.close(driver_pipe)


def kill_process_tree(leader: int) -> None:
    """Kills a process's group, the rest of its session if it leads one, and the descendants that have left both."""
    import psutil

    members = {leader}
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                members.add(pid)
    found: dict[int, psutil.Process] = {}
    for pid in [leader, *members]:
        if pid not in found:  # the leader, or an orphan, which it may have become only now
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(pid)
                found |= {process.pid: process for process in [root, *root.children(recursive=True)]}
    for process in found.values():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) != leader:
                process.kill()
    kill_group(leader)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # the group has ended already
        os.killpg(leader, signal.SIGKILL)


def limit_memory(allowance: int) -> None:
    """Writable private memory is what is limited: a limit on address space would break CUDA and mapped files."""
    status = Path("/proc/self/status")
    if not status.exists():  # only Linux enforces the limit
        return
    used = 1024 * int(status.read_text().partition("VmData:")[2].split()[0])
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    limit = used + allowance if hard == resource.RLIM_INFINITY else min(used + allowance, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    with contextlib.suppress(OSError):  # a container may forbid it
        Path("/proc/self/oom_score_adj").write_text("1000")  # if the machine runs out, end this and not the learner


def _score(form: SampleForm, samples: list[RewardInput], progress: Progress, timeout: float) -> list[Outcome]:
    calls = [samples] if form.batched else [[sample] for sample in samples]
    results: list[Any] = []
    for call in calls:
        seed_generators(call[0].seed)
        try:  # outside the event loop, as a plain function may run a loop of its own
            results.append(form.call(list(map(_with_environment, call)), progress))
        except BaseException as error:
            results.append(as_failure(error))
    if any(map(inspect.isawaitable, results)):
        results = event_loop().run_until_complete(_await_all(results, timeout))
    outcomes: list[Outcome] = []
    for call, result in zip(calls, results, strict=True):
        outcomes += [result] * len(call) if isinstance(result, Outcome) else form.read(result, len(call))
    return outcomes


def _with_environment(sample: RewardInput) -> RewardInput:
    return sample if sample.environment is None else replace(sample, environment=restore(sample.environment))


@cache
def event_loop() -> Any:
    """One loop serves all calls, as a reward may keep a client that is bound to it."""
    import asyncio

    return asyncio.new_event_loop()


async def _await_all(results: Sequence[Any], timeout: float) -> list[Any]:
    import asyncio

    async def wait_for(result: Any) -> Any:
        try:
            async with asyncio.timeout(timeout) as deadline:
                return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            return as_failure(error, late=deadline.expired())

    return await asyncio.gather(*map(wait_for, results))


def as_failure(error: BaseException, late: bool = False) -> Outcome:
    """Takes the place of the result of a call that raised, or that was cancelled for being `late`."""
    # torch reports a refused allocation as a RuntimeError.
    memory = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
    traceback.clear_frames(error.__traceback__)  # gives back what the reward was holding
    gave_up = isinstance(error, TimeoutError | subprocess.TimeoutExpired)  # at a deadline of the reward's own
    kind = "timeout" if late or gave_up else "memory" if memory else "exception"
    return Outcome(failure=kind, detail="" if late else _traceback(error), excused=_is_outage(error))


def _is_outage(error: BaseException | None, depth: int = 20) -> bool:
    """Also for the clients that users' rewards call, which wrap a refused connection and keep the response."""
    if error is None or not depth:
        return False
    with contextlib.suppress(Exception):  # an attribute may be a property that raises
        holders, names = (error, getattr(error, "response", None)), ("status_code", "status")
        if any(getattr(holder, name, None) in BUSY_STATUSES for holder in holders for name in names):
            return True
    cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    return isinstance(error, OutageError | ConnectionRefusedError) or _is_outage(cause, depth - 1)


def why_not_loaded(error: BaseException) -> str:
    return str(error) if isinstance(error, RewardSetupError) else f"loading it failed:\n{_traceback(error)}"


def _traceback(error: BaseException) -> str:
    """The traceback, without the frames that only call the user's code."""
    report = traceback.TracebackException.from_exception(error)
    ours = (os.path.dirname(__file__), os.path.join(os.path.dirname(__file__), "environments"))
    report.stack[:] = [
        frame
        for frame in report.stack
        if os.path.dirname(frame.filename) not in ours and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()[-5000:]


def seed_generators(seed: int) -> None:
    """A reward that draws random numbers must give the same result whichever process runs it."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def load_reward(kind: str, source: Any, arguments: dict[str, Any]) -> Callable[..., Any]:
    """Returns the callable that scores, with `arguments` bound or given to its class or factory.

    `source` is a built-in's module:name, an entry point's group and name, a pickle, or a config's `function`.
    """
    arguments = with_variables(arguments)
    if kind == "built-in":
        module, _, name = source.partition(":")
        return getattr(importlib.import_module(f"rewards.builtin.{module}"), name)(**arguments)
    release_package_name()
    if kind == "entry point":
        from importlib.metadata import entry_points

        found = entry_points(group=source[0])[source[1]].load()
    else:
        found = pickle.loads(source) if kind == "object" else find_function(source)
    signature = inspect.signature(found)
    is_factory = inspect.isclass(found) or "Callable" in str(signature.return_annotation)  # as TRL's get_* functions do
    if not is_factory and (made := _try_as_factory(found, arguments)) is not None:
        return made
    if not is_factory and not arguments:
        return found
    try:
        (signature.bind if is_factory else signature.bind_partial)(**arguments)
    except TypeError as error:
        raise RewardSetupError(f"its `settings` do not fit {signature}: {error}") from error
    reward = found(**arguments) if is_factory else partial(found, **arguments)
    if not callable(reward):
        raise RewardSetupError("the class has no __call__ method. Add one, which scores a sample")
    return reward


def _try_as_factory(found: Any, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """The reward that a function returns, if it is a factory that does not say so in an annotation.

    Only a call can tell. One is made if the settings are all that the function needs, and it asks for no completion.
    """
    inner = inspect.unwrap(found.func if isinstance(found, partial) else found)
    if not (inspect.isfunction(inner) or inspect.ismethod(inner)) or inspect.iscoroutinefunction(inner):
        return None
    signature = inspect.signature(found)
    try:
        signature.bind(**arguments)
    except TypeError:
        return None
    if (signature.parameters.keys() - arguments.keys()) & _COMPLETION_PARAMETERS:
        return None
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    nested = (constant.co_name for constant in inner.__code__.co_consts if inspect.iscode(constant))
    defines_function = any(name.isidentifier() or name == "<lambda>" for name in nested)
    if takes_all and not defines_function:  # it finds the sample in **kwargs, and a call may cost money
        return None
    try:
        made = found(**arguments)
    except Exception:
        if defines_function and not takes_all:
            raise
        return None  # as a reward it may work, and if not, its failure is shown then
    return made if callable(made) else None
