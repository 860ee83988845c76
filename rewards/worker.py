"""The program of a pool's processes. The parent makes one object, and each of its forks answers calls to that.

Only built-in types cross a connection, as the name `rewards` may belong to the user's own module in here. The parent
makes no event loop, since a fork would inherit its connections without their threads.
"""

import contextlib
import gc
import os
import pkgutil
import random
import resource
import subprocess
import sys
import traceback
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

from rewards.records import BUSY_STATUSES, OutageError, Outcome, RewardSetupError
from rewards.watchdog import fork_from_keeper, kept_status


def main(channel: int) -> None:
    for stream in (sys.stdout, sys.stderr):  # whole lines, as all these processes write to one place
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    connection = _go_on_in_kept_fork(channel)  # the user's files may start a daemon as they load
    _serve(connection, Parent(connection))


def _go_on_in_kept_fork(channel: int) -> Connection:
    fork_from_keeper(channel)
    connection = Connection(channel)
    with contextlib.suppress(ConnectionError):  # the driver is gone
        connection.send(os.getpid())
    return connection


def _serve(connection: Connection, target: object) -> None:
    """Answers with a result and None, or with None and the failure, until this process is killed."""
    os.set_inheritable(connection.fileno(), False)
    with contextlib.suppress(EOFError, ConnectionError):  # the driver is gone
        while True:
            task, arguments = connection.recv()
            try:
                _reply(connection, (getattr(target, task)(*arguments), None))
            except BaseException as error:
                failure = as_failure(error)
                detail = failure.detail
                if task in ("load", "describe"):
                    detail = str(error) if isinstance(error, RewardSetupError) else f"loading it failed:\n{detail}"
                _reply(connection, (None, ("crash" if isinstance(error, SystemExit) else failure.failure, detail)))


def _reply(connection: Connection, message: object) -> None:
    for stream in (sys.stdout, sys.stderr):  # once it has its answer, the driver may kill this process
        with contextlib.suppress(ValueError, AttributeError):  # the user's code has closed or replaced it
            stream.flush()
    connection.send(message)


class Parent:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def load(self, path: list[str], program: str, request: dict[str, Any]) -> None:
        make = pkgutil.resolve_name(program)
        sys.path[:] = path
        self.target = make(request)
        gc.freeze()  # or a collection in a fork would copy every page that holds an object

    def fork(self) -> int:
        """Starts a process on the connection that the driver sends, and returns the id of its keeper."""
        channel = recv_handle(self.connection)
        os.set_blocking(self.connection.fileno(), True)  # that call undoes it, if sockets have a default timeout
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                self.connection.close()
                _serve(_go_on_in_kept_fork(channel), self.target)
            finally:
                os._exit(1)  # never back into the parent's loop
        os.close(channel)
        return pid

    def wait(self, keeper: int) -> int:
        return kept_status(os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1]))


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


@cache
def event_loop() -> Any:
    """One loop serves all calls, as a reward may keep a client that is bound to it."""
    import asyncio

    return asyncio.new_event_loop()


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
