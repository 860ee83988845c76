"""The one way in which the processes that we start end with ours, even if it is killed.

A watchdog is this file run as a script, which waits until its stdin closes. It is a process of its own and not a
thread in the child, as code that hangs in big-number arithmetic never lets a thread run.
"""

import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = str(Path(__file__).parent.parent)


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


def kill_process_tree(leader: int | str, with_children: bool = True) -> None:
    """Kills a session and its descendants. An orphan that has left the session is not found.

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
