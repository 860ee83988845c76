"""MERGED: Taking a folder for a run or an ablation.

Writing so that a kill or a power cut leaves the old version or the new one, and never a part.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import IO

from grpo.errors import InputError

logger = logging.getLogger(__name__)

LEFTOVERS = ".*.partial"


def flush(path: Path) -> None:
    """A file's content, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _beside(target: Path) -> Path:
    # A name of its own, as a killed run's learner may still be writing under an earlier one.
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")


def write_text(target: Path, text: str) -> None:
    partial = _beside(target)
    try:
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the target's name, and place, only once it is complete."""
    partial = _beside(target)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            flush(path)
        remove_folder(target)
        partial.rename(target)
        flush(target.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(target: Path) -> None:
    """It loses its name first, so that what a kill leaves of it is not taken for the real thing."""
    if target.exists():
        shutil.rmtree(target.rename(_beside(target)))


def remove_leftovers(folder: Path) -> None:
    for path in folder.glob(LEFTOVERS):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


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


def take_lock(folder: Path) -> IO[str]:
    """The kernel releases it when this process ends, however it ends."""
    lock = (folder / LOCK).open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise InputError(f"output_dir: another run is writing to {folder}. Stop it, or choose another.") from None
    except OSError as error:
        logger.warning(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
    return lock
