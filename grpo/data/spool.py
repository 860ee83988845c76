"""Keeps the images that lie inside a data file out of memory. As its rows are read, they go into a temporary file."""

import base64
import binascii
import os
import re
import tempfile
import threading
import weakref
from dataclasses import dataclass
from typing import IO, Any

import PIL.Image

from grpo.config.data import Source
from grpo.errors import InputError
from rewards.records import find_column
from rollout_workers.image_files import as_png

IMAGE_COLUMNS = ("images", "image")
IMAGE_PARTS = ("image", "image_url", "input_image")  # the types of a message's parts
_DATA_URL = re.compile(r"data:image/[\w.+-]+(?:;[\w=-]+)*;base64,")
_BASE64 = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/]{20}")  # how PNG, JPEG, GIF and WebP begin in it


class Spool:
    """One for each source. Its file goes with the last image that lies in it."""

    def __init__(self, source: Source) -> None:
        self._names = IMAGE_COLUMNS if source.image_field is None else (source.image_field or "",)
        self._is_on, self._is_image = source.image_field is not False, dict[str, bool]()
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def takes(self, column: str) -> bool:
        """Whether a column of that name is for images."""
        if column not in self._is_image:
            self._is_image[column] = self._is_on and any(find_column(name, [column]) for name in self._names)
        return self._is_image[column]

    def row(self, cells: Any, where: str) -> Any:
        if not (self._is_on and isinstance(cells, dict)):
            return cells
        try:
            for name, cell in cells.items():
                if self.takes(name):
                    cells[name] = self.cell(cell)
                elif isinstance(cell, list):
                    for part in image_parts(cell):
                        part.update(self.cell(part))
        except (ValueError, OSError) as error:
            raise InputError(f"{where}: its image cannot be used, as {error}. Mend or remove the row.") from error
        return cells

    def cell(self, cell: Any, depth: int = 3) -> Any:
        """The same, with `Spooled` in the place of an image's bytes."""
        if isinstance(cell, list) and depth:
            return [self.cell(item, depth - 1) for item in cell]
        if isinstance(cell, dict) and depth:
            return {key: self.cell(item, depth - 1) for key, item in cell.items()}
        if isinstance(cell, str) and ((prefix := _DATA_URL.match(cell)) or _BASE64.match(cell)):
            try:
                return self.add(base64.b64decode(cell[prefix.end() if prefix else 0 :] + "=="))
            except binascii.Error:
                raise ValueError("its base64 is damaged") from None
        if isinstance(cell, PIL.Image.Image):
            return self.add(as_png(cell))
        return self.add(cell) if isinstance(cell, bytes) and cell else cell

    def add(self, data: bytes) -> "Spooled":
        with self._lock:
            if not self._file:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start = self._file.tell()
            self._file.write(data)
            self._file.flush()
        return Spooled(self, start, len(data))

    def read(self, start: int, length: int) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), length, start)


@dataclass(frozen=True, slots=True, repr=False)
class Spooled:
    spool: Spool
    start: int
    length: int

    def __bytes__(self) -> bytes:
        return self.spool.read(self.start, self.length)

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)

    def __str__(self) -> str:
        return data_url(bytes(self))

    def __repr__(self) -> str:
        return f"<{self.length} bytes>"


def data_url(data: bytes) -> str:
    kind = {b"\x89P": "png", b"\xff\xd8": "jpeg", b"GI": "gif", b"RI": "webp"}.get(data[:2], "unknown")
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def image_parts(messages: list[Any]) -> list[dict[str, Any]]:
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if isinstance(part, dict) and part.get("type") in IMAGE_PARTS]
