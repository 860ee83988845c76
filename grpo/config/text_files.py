"""Opens a config or a data file as text, whatever its encoding and compression, and limits its unpacked size."""

import contextlib
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import chardet
import fsspec

from grpo.errors import InputError, logger

VALUE_BYTES = 64  # about what a line or a value takes in memory, besides its text
# Only these encodings are used on a guess. Each has a bonus on chardet's confidence, as a few accents say little.
_GUESSABLE = {"utf-8": 0.0, "cp1252": 0.035, "cp1250": 0.02}
# chardet is offered more, so that a file in one of the others is refused and not misread.
_CANDIDATES = (*_GUESSABLE, "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5")
_FAR_FROM_ACCENTS = re.compile(rb"(?<=[\0-\x7f]{8})[\0-\x7f]+(?=[\0-\x7f]{8})|\x1a\Z")
# Matches a multi-byte character of UTF-8, but not Czech's "éšť" in Windows-1250, which looks like one.
_UTF8 = re.compile(rb"[\xc2-\xc5\xce-\xd1][\x80-\xbf]|[\xe0-\xf4](?![\x9a-\x9e]{2})[\x80-\xbf]{2}")


@contextlib.contextmanager
def open_text(path: Path, given: str | None, fix: str) -> Iterator[IO[str]]:
    """A byte-order mark overrides the `given` encoding. `fix` is the advice to show if the encoding may be wrong."""
    opened = partial(fsspec.core.OpenFile, fsspec.filesystem("file"), str(path), compression="infer")
    with explain_read_errors(path), opened("rb") as raw:
        sample = _sample(path, raw)
        marked = json.detect_encoding(sample)
        encoding = marked if marked != "utf-8" else given or _guess_encoding(sample)
        if encoding.startswith("cp") and not given:
            logger.warning(f"{path} is not UTF-8, and is read as Windows-{encoding[2:]}. Is that guess wrong? {fix}")
        try:
            with opened("rt", encoding=encoding) as file:
                yield file
        except UnicodeDecodeError as error:
            with opened("rt", encoding=encoding, errors="replace") as file:
                line = next((number for number, text in enumerate(file, start=1) if "\ufffd" in text), 1)
            raise InputError(f"{path}, line {line}: not {encoding.upper()}. {fix}") from error


def _guess_encoding(sample: bytes) -> str:
    if sample.isascii() or _UTF8.search(sample):
        return "utf-8"
    found = chardet.detect_all(sample, True, compat_names=False, include_encodings=_CANDIDATES)
    best = max(found, key=lambda one: one["confidence"] + _GUESSABLE.get(one["encoding"] or "", 0))["encoding"]
    return best if best in _GUESSABLE else "utf-8"


def _sample(path: Path, file: IO[bytes]) -> bytes:
    """The bytes that tell encodings apart. Reading the whole file here refuses an oversized one before it is parsed."""
    sample, size = b"", 0
    while chunk := file.read(2**20):
        size += len(chunk) + VALUE_BYTES * (chunk.count(b"\n") or chunk.count(b"\r"))
        check_unpacked(path, size, most=2**30 if fsspec.utils.infer_compression(str(path)) else 2**63)
        if not sample or (len(sample) < 2**18 and not chunk.isascii()):
            sample += _FAR_FROM_ACCENTS.sub(b" ", chunk)
    if sample.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PAR1")):
        raise InputError(f"{path} is a spreadsheet, a Parquet file or compressed, whatever its name says. Rename it.")
    return sample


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
