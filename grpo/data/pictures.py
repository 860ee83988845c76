"""A row's images, and the marks for their places in its prompt.

Each is decoded once as the data loads, for its size and its digest. Only the way to its file is kept.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsBytes

from grpo.data.spool import IMAGE_PARTS, data_url, image_parts
from grpo.errors import InputError
from rewards.image_marks import MARK, mark
from rollout_workers.image_files import decode, digest_of

PLACE = re.compile(r"<image(?:[ _]?(\d+))?>")  # as verl and LLaVA write it, or with a number, as MMMU does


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
