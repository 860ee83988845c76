"""The driver's handle on one reward process."""

import contextlib
import math
import os
import signal
import socket
import struct
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from rewards.records import Outcome

# By its place, as a `rewards` of the user's own may come first on the import path.
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); from rewards.worker import main; "
    "numbers = map(int, sys.argv[2:]); del sys.argv[1:]; main(*numbers)"
)


def end_group(leader: int) -> None:
    """Kills a reward process's group, and those of its descendants that have left the group."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(leader).children(recursive=True):
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(child.pid) != leader:
                    child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):  # the group has ended already
        os.killpg(leader, signal.SIGKILL)


class ProcessLostError(Exception):
    def __init__(self, failure: str, detail: str = "", was_killed: bool = False) -> None:
        self.was_killed = was_killed
        self.outcome = Outcome(failure=failure, detail=detail)


class RewardProcess:
    def __init__(self, environment: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        # Writing must not block for ever on a process that has been stopped.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 60, 0))
        watched, lifeline = os.pipe()  # never written to: it closes when this process ends, however it ends
        self._lifeline = os.fdopen(lifeline, "wb")
        self._connection = Connection(ours.detach())
        shared = (theirs.fileno(), watched)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START, str(Path(__file__).parent.parent), *map(str, shared)],
            pass_fds=shared,
            stdin=subprocess.DEVNULL,
            stdout=2,  # stdout is for results
            env=environment,
            start_new_session=True,  # one group to kill, which Ctrl-C does not reach
        )
        theirs.close()
        os.close(watched)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: Any, timeout: float) -> Any:
        """Raises ProcessLostError, with the process ended, if no answer comes in time."""
        try:
            self._connection.send(message)
            turns = math.ceil(timeout)  # so that time in which the whole job was suspended counts for one at most
            if any(self._connection.poll(timeout / turns) for _ in range(turns)):
                return self._connection.recv()
        except (EOFError, OSError) as error:
            self.close()
            status = self._process.returncode
            how = f"by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
            raise ProcessLostError(
                "crash", f"Its process ended {how}.", -status in (signal.SIGKILL, signal.SIGTERM)
            ) from error
        was_stopped = self.alive and psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        self.close()
        raise ProcessLostError("timeout", was_killed=was_stopped)

    def kill(self) -> None:
        """May be called while another thread waits in `ask`, which then ends."""
        if not self._lifeline.closed:  # until then the watchdog keeps the group's number from being reused
            end_group(self._process.pid)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._lifeline.close()
        self._connection.close()
