"""The driver's side of the killable processes in which users' code runs. worker.py is their program.

Each reward and each environment has a pool: one parent process, and forks of it that do the work. The pools of
`multiprocessing` and `concurrent.futures` cannot kill one call that hangs and carry on with the others.
"""

import contextlib
import logging
import math
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

import cloudpickle
import psutil

from rewards.records import ProcessLostError, RewardSetupError
from rewards.settings import PartSettings
from rewards.watchdog import CAN_ADOPT, ROOT, Watchdog, kept_status, kill_process_tree

logger = logging.getLogger("grpo")

EXIT_SECONDS = 10
# A kill reads the machine's list of processes. Hundreds at once would keep the driver's other threads from running.
_KILLING = threading.Lock()
# Our folder goes first on the import path, as a `rewards` module of the user's own may be on it too.
_SCRIPT = "import sys; sys.path.insert(0, sys.argv.pop()); from rewards.worker import main; main(int(sys.argv.pop()))"


class Process:
    """One of a pool's processes, for one thread at a time. It leads a session, and ends with all that it started."""

    def __init__(self, pid: int, connection: Connection, reap: Callable[["Process"], int | None]) -> None:
        self.pid, self.connection, self._reap, self._identity = pid, connection, reap, psutil.Process(pid)
        self.ends_descendants = True  # also those that have left its session

    def request(self, timeout: float, task: str, *arguments: Any, handle: int | None = None) -> Any:
        """Calls that method of the process's object. If that fails, it ends the process and raises ProcessLostError."""
        self.send(task, *arguments, handle=handle)
        return self.receive(timeout)

    def send(self, task: str, *arguments: Any, handle: int | None = None) -> None:
        with contextlib.suppress(OSError):  # it is gone or stopped, which `receive` finds out
            self.connection.send((task, arguments))
            if handle is not None:
                send_handle(self.connection, handle, self.pid)

    def wait(self, timeout: float, *others: int) -> list[Any]:
        """Returns which are readable: `connection`, and those other file descriptors."""
        return _wait([self.connection, *others], timeout)

    def receive(self, timeout: float) -> Any:
        try:
            if not self.wait(timeout):
                raise TimeoutError
            result, failure = self.connection.recv()
        except TimeoutError:
            failure = "timeout", "", self._status() == psutil.STATUS_STOPPED
        except (EOFError, OSError):
            status = self.close()
            # Without a status its parent is gone too, as when a scheduler signals every process.
            failure = "crash", _describe_exit(status), status in (None, -signal.SIGKILL, -signal.SIGTERM)
        if failure:
            self.close()
            raise ProcessLostError(*failure)
        return result

    @property
    def has_ended(self) -> bool:
        return self._status() == psutil.STATUS_ZOMBIE

    def _status(self) -> str:
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._identity.status()
        return psutil.STATUS_ZOMBIE

    def kill(self) -> None:
        """May be called while another thread waits in `request`, which then ends."""
        if self._identity.is_running() or not psutil.pid_exists(self.pid):  # or else another process has its id
            with _KILLING:
                kill_process_tree(self.pid, self.ends_descendants)

    def close(self) -> int | None:
        """Returns its exit status, if that can be had."""
        if self.connection.closed:
            return None
        self.kill()
        self.connection.close()
        return self._reap(self)


class Pool:
    """Any thread may call it. The parent makes `program(request)`, and each fork serves its own copy of that object."""

    def __init__(
        self,
        name: str,
        settings: PartSettings,
        program: str,
        request: dict[str, Any],
        variables: dict[str, str],
        scrub: Callable[[str], str],
    ) -> None:
        self.name, self.timeout, self.scrub = name, settings.start_timeout, scrub
        limits = {"memory": int(settings.memory_gib * 2**30), "timeout": settings.timeout}
        self._load = [os.path.abspath(entry) for entry in [*sys.path, "."]], program, request | limits
        self._variables = {"PYTHONHASHSEED": "0"} | variables
        self._parent: Process | None = None
        self._processes: set[Process] = set()
        self._is_closed, self._listing, self._asking_parent = False, threading.Lock(), threading.RLock()
        self._watchdog = Watchdog(kill_process_tree)

    def fork(self) -> Process:
        """Raises RewardSetupError if the code cannot be loaded."""
        with self._asking_parent:
            for _ in range(2):  # a parent that died while it was idle is only found out by using it
                if not self._parent or self._parent.connection.closed:
                    self._start_parent()
                with contextlib.suppress(ProcessLostError, psutil.NoSuchProcess):
                    return self._fork_of(self._parent)
        raise ProcessLostError("crash", "No process could be started for it.")

    def describe(self) -> tuple[Process, dict[str, Any]]:
        """Returns a fork that has loaded the rest of the code, and what that asks for. Or raises RewardSetupError."""
        with self._loading():
            return (process := self.fork()), process.request(self.timeout, "describe")

    def kill(self) -> None:
        """Ends every process, and so all waits."""
        with self._listing:
            self._is_closed = True
        for process in list(self._processes):
            process.ends_descendants = True
            process.kill()

    def close(self) -> None:
        """Call it after `kill`. It waits until the processes have given back their memory, which may be a GPU's."""
        deadline = time.monotonic() + EXIT_SECONDS
        while time.monotonic() < deadline and not all(process.has_ended for process in list(self._processes)):
            time.sleep(0.002)
        with self._asking_parent:
            if self._parent:
                self._parent.close()
        self._watchdog.close()

    def _start_parent(self) -> None:
        if self._is_closed:
            raise ProcessLostError("crash", f"The {self.name} has been closed.")
        if self._parent:
            logger.warning(f"the process that had loaded the {self.name} is gone. Another loads its files anew.")
        ours, theirs = _connect()
        with theirs:
            started = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _SCRIPT, str(theirs.fileno()), ROOT],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is for results
                env=self._variables,
                start_new_session=True,  # which Ctrl-C does not reach
            )
        with self._loading():
            try:
                self._parent = self._listed(ours, lambda: kept_status(started.wait()))
            except ProcessLostError:  # none of the user's code has run yet
                started.kill()
                started.wait()
                raise
            self._parent.request(self.timeout, "load", *self._load)
        self._parent.ends_descendants = False  # its forks are sound without it

    def _fork_of(self, parent: Any) -> Process:
        def exit_status() -> int | None:
            with self._asking_parent, contextlib.suppress(ProcessLostError):
                return parent.request(self.timeout, "wait", keeper)
            return None

        ours, theirs = _connect()
        with theirs:
            keeper = parent.request(self.timeout, "fork", handle=theirs.fileno())
        process = self._listed(ours, exit_status)
        process.ends_descendants = not CAN_ADOPT  # its keeper does that
        return process

    def _listed(self, connection: Connection, exit_status: Callable[[], int | None]) -> Process:
        """The process sends its id first. If it is given up before that, it finds its connection closed, and ends."""

        def reap(process: Process) -> int | None:
            with self._listing:
                self._processes.discard(process)
                if not self._is_closed:
                    self._watchdog.watch(pid, False)
            return exit_status()

        try:
            if not _wait([connection], self.timeout):
                connection.close()
                raise ProcessLostError("timeout", "")
            pid = connection.recv()
        except (EOFError, OSError):
            raise ProcessLostError("crash", _describe_exit(exit_status())) from None
        with self._listing:
            self._processes.add(process := Process(pid, connection, reap))
            if self._is_closed:
                kill_process_tree(pid)
            else:
                self._watchdog.watch(pid)
        return process

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except ProcessLostError as lost:
            cause = lost.detail or f"it did not load within start_timeout, {self.timeout:g} s"
            raise RewardSetupError(f"The {self.name}: {self.scrub(cause)}") from lost


def portable(source: Any, name: str) -> str | bytes | None:
    """The user's code for another process: its name, or else its pickle."""
    try:
        return source if source is None or isinstance(source, str) else cloudpickle.dumps(source)
    except Exception as error:
        raise RewardSetupError(
            f"The {name} cannot be sent to another process: {error}. Open its files, locks and connections when it is "
            "made or called, or name it as file.py:name."
        ) from error


def _wait(sources: list[Any], timeout: float) -> list[Any]:
    """It polls in short spells, so that a suspension of the whole job uses up one second of the timeout at most."""
    polls = max(math.ceil(timeout), 1)
    return next(filter(None, (wait(sources, timeout / polls) for _ in range(polls))), [])


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "Its process ended."
    how = f"by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
    return f"Its process ended {how}."


def _connect() -> tuple[Connection, socket.socket]:
    """Our end of a new connection, and the end for another process."""
    ours, theirs = socket.socketpair()
    # Writing must not block for ever on a process that has been stopped.
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 60, 0))
    return Connection(ours.detach()), theirs
