"""Writing so that a kill or a power cut leaves the old version or the new one, and never a part."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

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
