"""The program of a reward process: loads one reward, and answers calls until it is killed.

Only built-in types cross the connection, as the name `rewards` may be the user's own in here.
"""

import asyncio
import contextlib
import inspect
import os
import random
import resource
import subprocess
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rewards.forms import Sample, adapt
from rewards.loader import load_reward
from rewards.process import end_group
from rewards.records import Outcome, Progress, RewardInput, RewardSetupError


def main(channel: int, lifeline: int) -> None:
    _start_watchdog(channel, lifeline)
    os.set_inheritable(channel, False)
    for stream in (sys.stdout, sys.stderr):  # whole lines, as a reward's processes all write to one place
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    with contextlib.suppress(EOFError, ConnectionError):  # the driver is gone
        _serve(Connection(channel))


def _serve(connection: Connection) -> None:
    order = connection.recv()
    sys.path[:] = order["path"]
    try:
        form = adapt(load_reward(order["kind"], order["source"], order["arguments"]), order["form"])
        signature = form.signature()
    except BaseException as error:
        is_explained = isinstance(error, RewardSetupError)
        _reply(connection, str(error) if is_explained else f"loading it failed:\n{_trace(error)}")
        return
    _limit_memory(order["memory"])
    _reply(connection, vars(signature))
    loop = asyncio.new_event_loop()  # one for good, as a reward may keep a client that is bound to it
    while True:
        task, items, progress = connection.recv()
        if task == "readable":
            outcomes = [Outcome(float(form.function.readable(gold))) for gold in items]  # type: ignore[attr-defined]
        else:
            outcomes = _score(
                form, [RewardInput(**item) for item in items], Progress(**progress), loop, order["timeout"]
            )
        _reply(connection, [vars(outcome) for outcome in outcomes])


def _reply(connection: Connection, message: object) -> None:
    for stream in (sys.stdout, sys.stderr):  # once it has its answer, the driver may kill this process
        with contextlib.suppress(ValueError, AttributeError):  # the reward has closed or replaced it
            stream.flush()
    connection.send(message)


def _start_watchdog(channel: int, lifeline: int) -> None:
    """Ends this process, and all that it has started, when the driver is gone.

    It is a process and no thread, as a reward that hangs in big-number arithmetic never lets a thread run.
    """
    if os.fork() == 0:
        os.close(channel)
        os.read(lifeline, 1)
        end_group(os.getpgrp())
    os.close(lifeline)


def _limit_memory(allowance: int) -> None:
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


def _score(
    form: Sample, attempts: list[RewardInput], progress: Progress, loop: asyncio.AbstractEventLoop, timeout: float
) -> list[Outcome]:
    calls = [attempts] if form.batched else [[attempt] for attempt in attempts]
    results: list[Any] = []
    for call in calls:
        _seed(call[0].seed)
        try:  # outside the loop, as a plain function may run a loop of its own
            results.append(form.call(call, progress))
        except BaseException as error:
            results.append(_Failed(error))
    if any(map(inspect.isawaitable, results)):
        results = loop.run_until_complete(_await_all(results, timeout))
    return [
        outcome
        for call, result in zip(calls, results, strict=True)
        for outcome in ([result.outcome] * len(call) if isinstance(result, _Failed) else form.read(result, len(call)))
    ]


async def _await_all(results: Sequence[Any], timeout: float) -> list[Any]:
    async def settle(result: Any) -> Any:
        try:
            async with asyncio.timeout(timeout) as deadline:
                return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            return _Failed(error, late=deadline.expired())

    return await asyncio.gather(*map(settle, results))


class _Failed:
    def __init__(self, error: BaseException, late: bool = False) -> None:
        # torch reports a refused allocation as a RuntimeError.
        memory = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        traceback.clear_frames(error.__traceback__)  # gives back what the reward was holding
        gave_up = isinstance(error, TimeoutError | subprocess.TimeoutExpired)  # at a deadline of the reward's own
        kind = "timeout" if late or gave_up else "memory" if memory else "exception"
        self.outcome = Outcome(failure=kind, detail="" if late else _trace(error))


def _trace(error: BaseException) -> str:
    """The traceback, without the frames that only call the reward."""
    report = traceback.TracebackException.from_exception(error)
    ours = os.path.dirname(__file__)
    report.stack[:] = [
        frame for frame in report.stack if os.path.dirname(frame.filename) != ours and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()[-5000:]


def _seed(seed: int) -> None:
    """So that a reward which draws random numbers gives the same whichever process runs it."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
