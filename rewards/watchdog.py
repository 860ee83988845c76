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
from typing import Any

ROOT = str(Path(__file__).parent.parent)
CAN_ADOPT = sys.platform == "linux"
PR_SET_CHILD_SUBREAPER = 36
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


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes a child of this process, and not of init."""
    if CAN_ADOPT:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def fork_from_keeper(channel: int) -> None:
    """Returns in a fork that leads a session, and alone has that file descriptor.

    This process stays as its keeper: however the fork ends, it kills all that is left below it, and exits. One
    ancestor for all forks could not tell whose orphan it has adopted.
    """
    os.setsid()
    adopt_orphans()
    if (child := os.fork()) == 0:
        os.setsid()
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a scheduler may signal every process
    os.close(channel)
    while (ended := os.wait())[0] != child:
        pass
    with contextlib.suppress(ChildProcessError):  # nothing is left, which saves the slow search
        os.waitpid(-1, os.WNOHANG)
        import psutil

        psutil.wait_procs(kill_descendants(os.getpid()), timeout=5)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else SIGNALLED - status)


def kept_status(keepers: int) -> int:
    """From a keeper's exit status, that of its child. A negative one is a signal."""
    return SIGNALLED - keepers if SIGNALLED < keepers < SIGNALLED + signal.NSIG else keepers


def kill_descendants(ancestor: int) -> set[Any]:
    """Returns them. It searches again until it finds no more, as one may have forked meanwhile."""
    import psutil

    killed = set[psutil.Process]()
    with contextlib.suppress(psutil.Error):
        while found := [each for each in psutil.Process(ancestor).children(recursive=True) if each not in killed]:
            killed.update(found)
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.kill()
    return killed


def kill_process_tree(leader: int | str, with_children: bool = True) -> None:
    """Kills a session and its descendants. An orphan that has left the session is found if the leader has adopted it.

    The search for the leader's children reads every process of the machine, which is too slow for each episode.
    """
    import psutil

    leader, roots = int(leader), [int(leader)] * with_children
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader != pid:
                roots.append(pid)
    _signal(os.killpg, leader, signal.SIGSTOP)  # so that it starts no more, and is there to adopt until the end
    for pid in roots:
        _signal(os.kill, pid, signal.SIGSTOP)
        kill_descendants(pid)
        _signal(os.kill, pid, signal.SIGKILL)
    _signal(os.killpg, leader, signal.SIGKILL)


def _signal(send: Callable[[int, int], None], target: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended already
        send(target, number)


if __name__ == "__main__":
    watched = set[str]()
    for line in map(os.fsdecode, sys.stdin.buffer):
        (watched.add if line[0] == "1" else watched.discard)(line[1:-1])
    sys.path.insert(0, ROOT)
    for item in watched:
        pkgutil.resolve_name(sys.argv[1])(item)
