"""From an image file to the pixels that count as its content. The driver, the engines and the learner all use this."""

import hashlib
import io
from typing import SupportsBytes

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 64_000_000
# A digest is written in letters, so that nothing which looks for numbers in a prompt finds one in it.
_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # not EPS, for which Pillow runs a program


def decode(file: SupportsBytes) -> Image.Image:
    """Raises ValueError. Of an animation it takes the first frame."""
    try:
        with Image.open(io.BytesIO(bytes(file)), formats=_FORMATS) as image:
            return upright_rgb(image)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is damaged, or in none of the formats {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"it is damaged ({error})") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it on a white page. A plain conversion would show whatever colour transparent pixels have."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.width:,} × {image.height:,} pixels, and the limit is {MAX_PIXELS:,}")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        image = image.convert("I").point(lambda level: level / 257)  # or all levels above 255 would be white
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def digest_of(image: Image.Image) -> str:
    """Two files with the same pixels have the same digest."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:24].translate(_LETTERS)


def as_png(image: Image.Image) -> bytes:
    upright_rgb(image).save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()
