"""Finds a row's images, in a column or in its messages, in the forms in which data sets publish them."""

import contextlib
import mimetypes
import re
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from grpo.config.data import Source
from grpo.data.columns import parse_cell
from grpo.data.pictures import OnDisk, Picture
from grpo.data.spool import IMAGE_COLUMNS, Spool, Spooled, image_parts
from grpo.data.tables import Table
from grpo.errors import InputError
from rewards.records import find_column

MAX_FILE_BYTES = 2**28
FETCH_SECONDS = 60

_KEYS = ("bytes", "image", "image_url", "url", "path")  # where a mapping may hold an image
_URL = re.compile(r"https?://", re.IGNORECASE)


def find_image_column(table: Table, source: Source) -> str | None:
    """A column that names a container's image, as `python:3`, is none."""
    if source.image_field:
        if not (column := find_column(source.image_field, table.columns)):
            fix = f"Set data.image_field to one of: {', '.join(sorted(table.columns))}."
            raise InputError(f"{table.name} has no column {source.image_field!r}. {fix}")
        return column
    named = (find_column(name, table.columns) for name in IMAGE_COLUMNS if source.image_field is None)
    taken = filter(None, [source.answer_field, source.prompt_field])
    columns = set(filter(None, named)) - {find_column(name, table.columns) for name in taken}
    found = [c for c in sorted(columns) if any(_is_image(cells.get(c), table.folder) for _, cells in table.rows)]
    if len(found) > 1:
        raise InputError(f"{table.name} has images in {' and in '.join(found)}. Set data.image_field to one of them.")
    return next(iter(found), None)


def _is_image(cell: Any, folder: Path) -> bool:
    if isinstance(cell := _parsed(cell), list | dict):
        if isinstance(cell, list) and cell and isinstance(cell[0], int | float) and len(cell) > 2:
            return True  # pixels, which are refused and not passed over
        return any(_is_image(item, folder) for item in (cell if isinstance(cell, list) else map(cell.get, _KEYS)))
    if not isinstance(cell, str):
        return isinstance(cell, Spooled | bytes) and bool(cell)
    kind = mimetypes.guess_type(cell := cell[:1000].strip())[0] or ""
    with contextlib.suppress(OSError, ValueError):
        return (
            kind.startswith("image/") or cell.endswith(".webp") or bool(_URL.match(cell)) or (folder / cell).is_file()
        )
    return False


def _parsed(cell: Any) -> Any:
    """A CSV file has a list or a mapping as a text."""
    is_written = isinstance(cell, str) and cell.startswith(("[", "{"))
    return found if is_written and (found := parse_cell(cell)) is not None else cell


@dataclass(frozen=True, eq=False)
class PictureReader:
    """For one table."""

    column: str | None
    folder: Path  # what its paths are relative to
    spool: Spool
    may_fetch: bool
    _by_name: dict[str, Picture] = field(default_factory=dict)  # as many questions may be about one file

    def read(self, cells: dict[str, Any], prompt: str | None, origin: str) -> dict[str, Any]:
        """The cells, with a `Picture` for each image of the column, and of the messages in the column `prompt`."""
        if self.column:
            cell = self.spool.row({self.column: _parsed(cells.get(self.column))}, origin)[self.column]
            found = [p for item in (cell if isinstance(cell, list) else [cell]) if (p := self._picture(item, origin))]
            cells = cells | {self.column: found if isinstance(cell, list) else next(iter(found), None)}
        chat = cells.get(prompt or "")
        chat = _parsed(chat) if isinstance(chat, str) and "image" in chat else chat
        if prompt and isinstance(chat, list) and image_parts(chat):
            for part in image_parts(chat := self.spool.row({prompt: chat}, origin)[prompt]):
                picture = self._picture(part, origin)
                part.clear()
                part.update({"type": "image"} | ({"image": picture} if picture else {}))
            cells = cells | {prompt: chat}
        return cells

    def _picture(self, item: Any, origin: str) -> Picture | None:
        while isinstance(item, dict) and item.keys() & {"type", *_KEYS}:
            item = next((item[key] for key in _KEYS if item.get(key)), None)
        if isinstance(item, Picture) or item in (None, "", b"") or item != item:  # NaN is pandas' empty cell
            return item if isinstance(item, Picture) else None
        try:
            if isinstance(item, Spooled):
                return Picture.of(item)
            if not isinstance(item, str):
                raise ValueError("it is no path, bytes, data URL or image")
            if item not in self._by_name:
                self._by_name[item] = Picture.of(self._fetched(item) if _URL.match(item) else self._on_disk(item))
            return self._by_name[item]
        except (ValueError, OSError) as error:
            name = repr(item[:200]) if isinstance(item, str) else reprlib.repr(item)
            raise InputError(
                f"{origin}: the image {name} cannot be used, as {error}. Mend or remove the row."
            ) from None

    def _on_disk(self, name: str) -> OnDisk:
        name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name.strip()
        spellings = [self.folder / Path(each).expanduser() for each in (name, name.replace("\\", "/"))]
        if not (path := next(filter(Path.is_file, spellings), None)):
            raise ValueError(f"there is no file {spellings[-1]}. A path counts from the data file's folder")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"its file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        path.open("rb").close()  # which says so if it may not be read
        return OnDisk(str(path.absolute()))

    def _fetched(self, url: str) -> Spooled:
        import httpx2

        if not self.may_fetch:
            raise ValueError("an address is fetched only if data.fetch_images is true")
        data = bytearray()
        try:
            with httpx2.stream("GET", url, follow_redirects=True, timeout=FETCH_SECONDS) as response:
                if not response.is_success:
                    raise ValueError(f"its server answers with status {response.status_code}")
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) > MAX_FILE_BYTES:
                        raise ValueError(f"its file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ValueError(f"fetching it failed ({error})") from error
        return self.spool.add(bytes(data))
