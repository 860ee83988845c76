"""In a prompt or a message, a mark such as `<image:gbkpa…>` stands where an image is shown. So contents stay texts."""

import base64
import hashlib
import io
import re
import sys
from collections.abc import Callable
from typing import Any

MARK = re.compile(r"<image:([a-p]{24})>")
FILES = "image_files"  # the key under which an environment's message brings the images of its marks, in base64
_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_files: dict[str, str] = {}  # by their marks. An episode has a process of its own.


def mark(digest: str) -> str:
    return f"<image:{digest}>"


def is_image(value: Any) -> bool:
    """Whoever has made an image has imported Pillow."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def marked(image: Any) -> str:
    """For an environment's process. It takes a Pillow image, a file's bytes, or those in base64 or as a data URL."""
    if is_image(image):
        image = encoded(image)
    if not isinstance(image, bytes | str) or (isinstance(image, str) and re.match(r"(https?|file)://", image)):
        raise TypeError("an image must be a Pillow image, a file's bytes or a data URL. No address is fetched")
    text = base64.b64encode(image).decode() if isinstance(image, bytes) else image.rpartition(",")[2]
    _files[found := mark(hashlib.sha256(text.encode()).hexdigest()[:24].translate(_LETTERS))] = text
    return found


def cut_around_marks(text: str, cut: Callable[[str], str]) -> str:
    """Images have room of their own. If the text is too long, they follow what is left of it."""
    plain = MARK.sub("", text)
    return text if (left := cut(plain)) == plain else left + "".join(each[0] for each in MARK.finditer(text))


def files_of(text: str) -> dict[str, dict[str, str]]:
    """What a message with that content must bring along."""
    found = {each[0]: _files[each[0]] for each in MARK.finditer(text) if each[0] in _files}
    return {FILES: found} if found else {}


def encoded(image: Any) -> bytes:
    """As PNG, which knows few of Pillow's modes."""
    plain = image if image.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA") else image.convert("RGB")
    plain.save(file := io.BytesIO(), "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()
