"""Working out how a text file is encoded."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from grpo.errors import InputError

LEGACY = "cp1252"
_MARKS = {  # UTF-32's first, as one of them begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_ARCHIVES = {b"PK\x03\x04": "a spreadsheet or a zip archive", b"\x1f\x8b": "gzip-compressed", b"PAR1": "a Parquet file"}
# Western text has neither UTF-8's byte sequences nor whole words of letters beyond ASCII.
_UTF8 = re.compile(rb"[\xc2-\xc5\xce-\xd1][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_OTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{4}")


def find_encoding(path: Path, given: str | None, fix: str) -> str:
    """An encoding in which all of the file can be read. `fix` is the advice for when there is none."""
    start = next(_chunks(path), b"")
    for mark, kind in _ARCHIVES.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {kind}, whatever its name says. Save it as plain text.")
    marked = next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)
    if not (marked or given) and b"\0" in start[:2]:
        marked = "utf-16-le" if start[0] else "utf-16-be"
    encoding = marked or given or "utf-8"
    line = _first_fault(path, encoding)
    if line is None:
        return encoding
    western = not any(_UTF8.search(chunk) or _OTHER_SCRIPT.search(chunk) for chunk in _chunks(path))
    if not (marked or given) and western and _first_fault(path, LEGACY) is None:
        return LEGACY
    tried = marked or given or "UTF-8, and the file does not look like Windows-1252"
    raise InputError(f"{path}, line {line}: not {tried}. {fix}")


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                yield chunk
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _first_fault(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    except UnicodeError:  # UTF-16 was named, and the file has no byte-order mark
        return line
    return None
