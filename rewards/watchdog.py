"""The one way in which the processes that we start end with ours, even if it is killed.

A watchdog is this file run as a script, which waits until its stdin closes. It is a process of its own and not a
thread in the child, as code that hangs in big-number arithmetic never lets a thread run.

A daemon leaves its session and its parent, so it can be found only below an ancestor that adopts orphans.
"""

import contextlib
import ctypes
import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = str(Path(__file__).parent.parent)
CAN_ADOPT = sys.platform == "linux"
PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36
KEEPER = "grpo-keeper"
SIGNALLED = 128  # as in a shell, a keeper's status is this plus the signal that ended its child


class Watchdog:
    """Once this process has ended, it calls `clean_up` with the text of each item that is still being watched."""

    def __init__(self, clean_up: Callable[[str], None]) -> None:
        command = [sys.executable, "-P", __file__, f"{clean_up.__module__}:{clean_up.__name__}"]
        self._process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )

    def watch(self, item: object, is_watched: bool = True) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # somebody has killed it, which need not end the run
            self._process.stdin.write(os.fsencode(f"{is_watched:d}{item}\n"))

    def close(self) -> None:
        with self._process:
            self._process.kill()


def fork_from_keeper(channel: int) -> None:
    """Returns in a fork that leads a session, and alone has that file descriptor.

    This process stays as its keeper: however the fork ends, it kills all that is left below it, and exits. One
    ancestor for all forks could not tell whose orphan it has adopted.
    """
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    if (child := os.fork()) == 0:
        os.setsid()
        return
    _prctl(PR_SET_NAME, KEEPER.encode())
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a scheduler may signal every process
    os.close(channel)
    while (ended := os.wait())[0] != child:
        pass
    with contextlib.suppress(ChildProcessError):  # nothing is left, which saves the slow search
        os.waitpid(-1, os.WNOHANG)
        _kill_adopted()
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else SIGNALLED - status)


def kept_status(keepers: int) -> int:
    """From a keeper's exit status, that of its child. A negative one is a signal."""
    return SIGNALLED - keepers if SIGNALLED < keepers < SIGNALLED + signal.NSIG else keepers


def _prctl(option: int, value: int | bytes) -> None:
    if CAN_ADOPT:
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _kill_adopted() -> None:
    """Each one that ends leaves its own children to this process. Another keeper is spared, as its fork is sound."""
    import psutil

    seen = set[psutil.Process]()
    while found := set(psutil.Process().children()) - seen:
        seen, killed = seen | found, []
        for process in found:
            with contextlib.suppress(psutil.Error):
                if process.name() != KEEPER:
                    process.kill()
                    killed.append(process)
        psutil.wait_procs(killed, timeout=5)


def kill_process_tree(leader: int | str, with_children: bool = True) -> None:
    """Kills a session and its descendants. An orphan that has left the session is for its keeper to find.

    The search for the leader's children reads every process of the machine, which is too slow for each episode.
    """
    import psutil

    leader, members = int(leader), set[int]()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader != pid:
                members.add(pid)
    found: dict[int, psutil.Process] = {}
    for pid in [*[leader] * with_children, *members]:
        if pid not in found:  # the leader, or an orphan, which it may have become only now
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(pid)
                found |= {process.pid: process for process in [root, *root.children(recursive=True)]}
    with contextlib.suppress(ProcessLookupError, PermissionError):  # its group has ended already
        os.killpg(leader, signal.SIGKILL)
    for process in found.values():
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    watched = set[str]()
    for line in map(os.fsdecode, sys.stdin.buffer):
        (watched.add if line[0] == "1" else watched.discard)(line[1:-1])
    sys.path.insert(0, ROOT)
    for item in watched:
        pkgutil.resolve_name(sys.argv[1])(item)
