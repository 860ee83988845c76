"""Opens a config or a data file as text, whatever its encoding and compression, and limits its unpacked size."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import chardet
import fsspec

from grpo.errors import InputError, logger

VALUE_BYTES = 64  # about what a line or a value takes in memory, besides its text
GUESSED_BYTES = 2**24
# With Windows-1250 or Windows-1251 among them, chardet misreads Western files that have few accents.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp932", "gb18030")


@contextlib.contextmanager
def open_text(path: Path, given: str | None, fix: str) -> Iterator[IO[str]]:
    """Without a `given` encoding, it is guessed. `fix` is the advice to show if it may be wrong."""
    opened = partial(fsspec.core.OpenFile, fsspec.filesystem("file"), str(path), compression="infer")
    with explain_read_errors(path), opened("rb") as raw:
        data = _bounded_bytes(path, raw)
        encoding = given or _guess_encoding(data)
        del data
        if not (given or encoding.startswith(("utf", "ascii"))):
            logger.warning(f"{path} is not UTF-8, and is read as {encoding}. Is that guess wrong? {fix}")
        try:
            with opened("rt", encoding=encoding) as file:
                yield file
        except UnicodeDecodeError as error:
            with opened("rt", encoding=encoding, errors="replace") as file:
                line = next((number for number, text in enumerate(file, start=1) if "\ufffd" in text), 1)
            raise InputError(f"{path}, line {line}: not {encoding.upper()}. {fix}") from error


def _guess_encoding(data: bytearray) -> str:
    guess = chardet.detect(
        data, max_bytes=min(len(data) + 1, GUESSED_BYTES - 1), include_encodings=_ENCODINGS, compat_names=False
    )
    return guess["encoding"] or "utf-8"


def _bounded_bytes(path: Path, file: IO[bytes]) -> bytearray:
    """Refuses an oversized file before it is parsed. Returns its start and what is not ASCII, to tell the encoding."""
    data, size = bytearray(), 0
    while chunk := file.read(2**20):
        size += len(chunk) + VALUE_BYTES * (chunk.count(b"\n") or chunk.count(b"\r"))
        check_unpacked(path, size, most=2**30 if fsspec.utils.infer_compression(str(path)) else 2**63)
        data += chunk if not data or (len(data) < GUESSED_BYTES and not (chunk + data[-1:]).isascii()) else b""
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PAR1")):
        raise InputError(f"{path} is a spreadsheet, a Parquet file or compressed, whatever its name says. Rename it.")
    return data


def check_unpacked(path: Path, size: int, most: int = 2**63) -> None:
    """Refuses a decompression bomb: a file whose `size` in memory is out of all proportion to its size on disk."""
    if size > (limit := min(max(200 * path.stat().st_size, 2**28), most)):
        raise InputError(f"{path} unpacks to over its limit of {limit >> 20:,} MiB. If so meant, use plain JSONL.")


@contextlib.contextmanager
def explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Remove any huge row, and save it as JSONL.") from None
    except Exception as error:  # each format and codec has errors of its own
        raise InputError(f"Cannot read {path}: {error}. Save it as what its name says, and in full.") from error
