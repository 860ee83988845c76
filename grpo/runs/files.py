"""Files and folders on disk: atomic writes, which a kill cannot leave half done, and claiming an output folder."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Self

from grpo.errors import InputError, logger

LOCK = ".lock"
PARTIAL_FILES = ".*.*.partial"  # what is still being written, or what a kill left behind


def flush(path: Path) -> None:
    """Forces a file's content, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial_path(target: Path) -> Path:
    # The name is random because a killed run's learner may still be writing under an earlier one.
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")


def write_text(target: Path, text: str) -> None:
    """Replaces the file atomically: a reader sees either the old text or the new."""
    partial = _partial_path(target)
    try:
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`. If a kill leaves it behind, a resume removes it."""
    partial = _partial_path(target)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yields a temporary folder to fill. It replaces `target` only if the block succeeds."""
    with staging_folder(target) as partial:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            flush(path)
        remove_folder(target)
        partial.rename(target)
        flush(target.parent)


def free_name(path: Path) -> Path:
    """The path, with a number at its end if it is taken."""
    return next(free for n in count() if not (free := path.with_name(f"{path.name}-{n}") if n else path).exists())


def remove_folder(target: Path) -> None:
    """Renames the folder before deleting it, so that a kill cannot leave half of it under its real name."""
    if target.exists():
        shutil.rmtree(target.rename(_partial_path(target)))


def remove_partial_files(folder: Path) -> None:
    for path in folder.glob(PARTIAL_FILES):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def new_folder(parent: Path, prefix: str = "") -> Path:
    """Creates a folder in `parent` that is named for the current time."""
    stem = f"{prefix}{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count():
        path = Path(os.path.abspath(parent), f"{stem}-{attempt}" if attempt else stem)
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


class OutputFolder:
    """The folder of a run or of an ablation, as a context manager that keeps other processes out of it.

    Nothing is created on entering, so a run that is refused leaves no trace.
    """

    kind: str  # "run" or "ablation". The file run.json or ablation.json marks a folder as one of that kind.
    needs_resume: str  # the refusal of a marked folder without --resume
    holds_other_files: str  # the refusal of a folder that is neither marked nor empty

    def __init__(self, path: Path, is_named: bool, resume: bool) -> None:
        """`is_named` tells whether the path is the user's output_dir."""
        if resume and not is_named:
            raise InputError(f"--resume needs an output_dir, to know which {self.kind} to go on with. Set one.")
        self.path, self.is_named, self.resume = path, is_named, resume
        self.existed = False  # whether the folder was marked on entering
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.existed = self.is_named and self._is_marked()
        if self.existed and not self.resume:
            raise InputError(f"output_dir: {self.path} {self.needs_resume}")
        if self.is_named and not self.existed and self.path.exists() and not _is_empty(self.path):
            raise InputError(f"output_dir: {self.path} {self.holds_other_files}")
        _check_writable(self.path)
        if self.existed:
            self._lock = _take_lock(self.path)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = _take_lock(self.path)
        if self._is_marked():
            raise InputError(f"output_dir: another {self.kind} has just taken {self.path}. Choose another.")

    def _is_marked(self) -> bool:
        return (self.path / f"{self.kind}.json").exists()


def _is_empty(path: Path) -> bool:
    """A lock file and partial files do not count, because a run that is killed as it starts leaves those."""
    return path.is_dir() and all(entry.name == LOCK or entry.match(PARTIAL_FILES) for entry in path.iterdir())


def _check_writable(path: Path) -> None:
    nearest = nearest_existing(path)
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"output_dir: cannot write in {nearest}: {error.strerror}. Choose another.") from error


def _take_lock(folder: Path) -> contextlib.ExitStack:
    """Keeps other runs out of the folder until the result is closed, or this process ends in any way."""
    import filelock  # slow to import, and `grpo --help` does not need it

    # The library's fallback is a marker file, which would outlive a killed run.
    lock = filelock.FileLock(folder / LOCK, blocking=False, fallback_to_soft=False, thread_local=False)
    held = contextlib.ExitStack()
    try:
        held.enter_context(lock)
    except filelock.Timeout:
        raise InputError(f"output_dir: another run is writing to {folder}. Stop it, or choose another.") from None
    except OSError as error:
        logger.warning(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
    return held
