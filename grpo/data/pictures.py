"""Finds a row's images, in a column or in its messages, and marks their places in its prompt.

Each is decoded once as the data loads, for its size and its digest. Only the way to its file is kept.
"""

import contextlib
import mimetypes
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsBytes
from urllib.parse import unquote

from grpo.config.data import Source
from grpo.data.columns import parse_cell
from grpo.data.spool import IMAGE_COLUMNS, IMAGE_PARTS, Spool, Spooled, data_url, image_parts
from grpo.data.tables import Table
from grpo.errors import InputError
from rewards.image_marks import MARK, mark
from rewards.records import find_column
from rollout_workers.image_files import decode, digest_of

MAX_FILE_BYTES = 2**28
FETCH_SECONDS = 60
PLACE = re.compile(r"<image(?:[ _]?(\d+))?>")  # as verl and LLaVA write it, or with a number, as MMMU does
_KEYS = ("bytes", "image", "image_url", "url", "path")  # where a mapping may hold an image
_URL = re.compile(r"https?://", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class OnDisk:
    path: str

    def __bytes__(self) -> bytes:
        with contextlib.suppress(OSError):
            return Path(self.path).read_bytes()
        return b""  # whoever decodes it says that it has gone

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)

    def __str__(self) -> str:
        return self.path


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Picture:
    """Users' processes get it as a Pillow image, and a JSON file as its path or a data URL."""

    digest: str
    size: tuple[int, int]
    file: SupportsBytes

    @classmethod
    def of(cls, file: SupportsBytes) -> "Picture":
        """Raises ValueError."""
        image = decode(file)
        return cls(digest_of(image), image.size, file)

    def __reduce_ex__(self, protocol: Any) -> Any:
        image = decode(self.file)
        return type(image), (), image.__getstate__()

    def __str__(self) -> str:
        return data_url(self.file) if isinstance(self.file, bytes) else str(self.file)

    def __repr__(self) -> str:
        return mark(self.digest)


Pictures = Mapping[str, Picture]  # by their digests


def pictures_in(texts: Iterable[str], known: Pictures) -> list[Picture]:
    """In the order in which the texts show them. A mark that stands for no image is mere text."""
    return [known[digest] for text in texts for digest in MARK.findall(text) if digest in known] if known else []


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


def listed(cell: Any) -> list[Picture]:
    """Those of an image column's cell, once it has been read."""
    return cell if isinstance(cell, list) else [cell] if cell else []


def with_marked_parts(cell: Any) -> tuple[Any, list[Picture]]:
    """A prompt's cell with text parts for its image parts, and their images. One without an image is just a place."""
    if not (isinstance(cell, list) and (parts := image_parts(cell))):
        return cell, []

    def as_text(part: Any) -> Any:
        if not (isinstance(part, dict) and part.get("type") in IMAGE_PARTS):
            return part
        return repr(part["image"]) if isinstance(part.get("image"), Picture) else "<image>"

    chat = [m | {"content": list(map(as_text, m["content"]))} if image_parts([m]) else m for m in cell]
    return chat, [part["image"] for part in parts if isinstance(part.get("image"), Picture)]


def placed(texts: list[str], first: int, pictures: list[Picture], origin: str) -> list[str]:
    """Puts the images' marks at the places that the texts have for them, or else in front of the text `first`."""
    pictures = [each for each in pictures if not any(repr(each) in text for text in texts)]  # as in a saved prompt
    places = [number for text in texts for number in PLACE.findall(text)]
    if not places:
        return [("".join(map(repr, pictures)) if n == first else "") + text for n, text in enumerate(texts)]
    order = [int(number) - 1 if number else count for count, number in enumerate(places)]
    if set(order) != set(range(len(pictures))):
        raise InputError(
            f"{origin}: the prompt has places for {len({*order})} images, and the row has {len(pictures)}. Write "
            "<image> once for each, or not at all."
        )
    marks = (repr(pictures[number]) for number in order)
    return [PLACE.sub(lambda _: next(marks), text) for text in texts]
