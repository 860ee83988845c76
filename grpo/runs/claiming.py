"""Taking a folder for a run or an ablation."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import IO

from grpo.errors import InputError
from grpo.runs.durable import LEFTOVERS

LOCK = ".lock"


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def check_writable(path: Path) -> None:
    nearest = nearest_existing(path)
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"output_dir: cannot write in {nearest}: {error.strerror}. Choose another.") from error


def is_empty(path: Path) -> bool:
    """But for what a kill leaves of a start."""
    return path.is_dir() and all(entry.name == LOCK or entry.match(LEFTOVERS) for entry in path.iterdir())


def new_folder(parent: Path, prefix: str = "") -> Path:
    stem = f"{prefix}{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count():
        path = Path(os.path.abspath(parent), f"{stem}-{attempt}" if attempt else stem)
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def take_lock(folder: Path, notify: Callable[[str], None]) -> IO[str]:
    """The kernel releases it when this process ends, however it ends."""
    lock = (folder / LOCK).open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise InputError(f"output_dir: another run is writing to {folder}. Stop it, or choose another.") from None
    except OSError as error:
        notify(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
    return lock
