"""An image's file, read the same way by the gateway that checks it and the worker that shows it.

All of this takes time, and belongs on no event loop.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

MOST_PIXELS = 178_000_000  # Pillow opens no more

# Pillow knows dozens of formats, and runs another program for one of them.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# What sets an image upright, by its EXIF orientation. `ImageOps.exif_transpose` also writes the
# other tags back, and fails on the flawed ones that some cameras leave.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_TURNS[orientation] for orientation in (5, 6, 7, 8)}

# Its warnings are about callers' files, and would let them fill the log.
warnings.filterwarnings("ignore", module=r"PIL\.")


class BadImage(ValueError):
    """Its message completes "the image ...", and quotes nothing of the file."""


class Header(NamedTuple):
    format: str | None  # as Pillow names it
    width: int
    height: int


def read_header(file: bytes) -> Header:
    """Decodes nothing. Raises BadImage."""
    with _opened(file) as image:
        return Header(image.format, image.width, image.height)


def upright_size(file: bytes) -> tuple[int, int]:
    """The size of what `read_image` gives. Raises BadImage unless the file can be decoded."""
    with _opened(file) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG is then read whole, but drawn at an eighth of its size
        image.load()
        return (height, width) if _turn_of(image) in _SIDEWAYS else (width, height)


def read_image(file: bytes) -> Image.Image:
    """The first frame as a viewer shows it: upright, in RGB, and on white. Raises BadImage."""
    with _opened(file) as image:
        image.load()
        turn = _turn_of(image)
        colours = _on_white(_in_8_bits(image))
        return colours if turn is None else colours.transpose(turn)


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise BadImage(f"has over {MOST_PIXELS} pixels (--max-image-pixels)") from None
    except MemoryError:
        raise
    except Exception:  # each decoder has errors of its own
        raise BadImage("is damaged or cut short") from None


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows an image whose tags are broken
        return None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow scales 16-bit colours down, but would clip 16-bit greys."""
    if not image.mode.startswith("I"):
        return image
    greys = np.asarray(image)
    scaled = (greys >> 8).astype(np.uint8)
    if "transparency" in image.info:
        scaled[greys == image.info["transparency"]] = 255
    return Image.fromarray(scaled)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    with_alpha = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(with_alpha, mask=with_alpha)
    return page
