"""Ends a private Ray's processes and removes its temporary folder, even if the driver is killed."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from rewards.watchdog import Watchdog

PREFIX = "grpo-ray-"
OWNER = "owner"  # a file that the driver holds a lock on


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    """A temporary folder. Neither it, nor a process that was started in it, outlives the block or this process."""
    # Ray's sockets live in it, and a socket's path is limited to about 100 bytes.
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) <= 16 else "/tmp").resolve()
    _remove_abandoned(parent)
    folder = tempfile.mkdtemp(prefix=PREFIX, dir=parent)
    with contextlib.closing(Watchdog(clean_up)) as watchdog, open(Path(folder, "claim"), "w") as owner:
        watchdog.watch(folder)
        with contextlib.suppress(OSError):  # without locks the folder is never taken for abandoned
            fcntl.flock(owner, fcntl.LOCK_EX)
            Path(folder, "claim").rename(Path(folder, OWNER))
        try:
            yield folder
        finally:
            clean_up(folder)


def _remove_abandoned(parent: Path) -> None:
    """Removes the folders of runs that were killed together with their watchdogs."""
    for owner in parent.glob(f"{PREFIX}*/{OWNER}"):
        with contextlib.suppress(OSError), owner.open() as file:  # it is in use, or another user's
            if owner.stat().st_uid == os.getuid():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(owner.parent)


def kill_ray_processes(folder: str) -> None:
    """Ray's daemons are known by their current folder, and its workers by descent from those."""
    family = set()
    for process in psutil.process_iter(["cwd", "cmdline"]):
        is_rays = any(folder in word or word.startswith("ray::") for word in process.info["cmdline"] or [])
        if is_rays and process.info["cwd"] == folder:
            with contextlib.suppress(psutil.NoSuchProcess):
                family |= {process, *process.children(recursive=True)}
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def clean_up(folder: str) -> None:
    kill_ray_processes(folder)
    for _ in range(3):  # a process may write one more file as it dies
        shutil.rmtree(folder, ignore_errors=True)
