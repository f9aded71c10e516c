"""From an image's URL to a file that is known to be whole and within the limits."""

import binascii
import hashlib
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from gateway.images.memory import under_ceiling
from gateway.settings import GatewaySettings
from gateway.text.interruption import expect_work, stop_if_asked
from tidegate.protocol.image_files import BadImage, Header, read_header, upright_size
from tidegate.runtime.recent import Recent

# More than the event loop will give, since even a tiny file can take long.
_SECONDS_TO_OPEN = 0.02
# So a thread takes a screenshot, and leaves a large photo and its memory to the child process.
_SECONDS_PER_PIXEL = 1e-7
# As in a JPEG or a GIF. A PNG of one row would take its decoder 20 bytes a pixel.
_LONGEST_SIDE = 65_535
_MOST_ESCAPES = 1_000_000  # each takes tens of bytes to undo
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")

# By digest. An agent sends all of its screenshots again with each turn.
_known: Recent[str, tuple[Header, tuple[int, int]]] = Recent(4096)


class CheckedFile(NamedTuple):
    file: bytes
    digest: str
    width: int
    height: int


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def file_in(data_url: str, settings: GatewaySettings) -> bytes:
    """Whatever its media type says. Raises BadImage."""
    head, comma, text = data_url.partition(",")
    if not comma:
        raise BadImage("has a data URL with no comma")
    data = text.encode(errors="replace")
    if b"%" in data:
        if data.count(b"%") > _MOST_ESCAPES:
            raise BadImage(f"has over {_MOST_ESCAPES} percent escapes; use plain base64")
        data = unquote_to_bytes(data)
    is_base64 = head.lower().rstrip().endswith(";base64")
    if is_base64:
        data = data.translate(_STANDARD_ALPHABET, delete=b" \t\r\n").rstrip(b"=")
    if (len(data) * 3 // 4 if is_base64 else len(data)) > settings.max_image_size:
        raise too_large(settings)
    if not is_base64:
        return data
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        raise BadImage("is not valid base64") from None


def too_large(settings: GatewaySettings) -> BadImage:
    limit = settings.max_image_size
    return BadImage(f"is larger than the limit of {limit} bytes (--max-image-size)")


def checked(file: bytes, settings: GatewaySettings) -> CheckedFile:
    """Raises BadImage."""
    stop_if_asked()
    digest = hashlib.sha256(file).hexdigest()
    if known := _known.get(digest):
        header, size = known
        _check_header(header, settings)
        return CheckedFile(file, digest, *size)
    expect_work(_SECONDS_TO_OPEN)
    try:
        header = _header_of(file, settings)
        _check_header(header, settings)
        expect_work(header.width * header.height * _SECONDS_PER_PIXEL)
        with under_ceiling(settings):
            size = upright_size(file)
    except MemoryError:
        raise BadImage("takes too much memory to decode") from None
    _known.keep(digest, (header, size))
    return CheckedFile(file, digest, *size)


def _header_of(file: bytes, settings: GatewaySettings) -> Header:
    """A JPEG's metadata may take 30 times its bytes."""
    if file.startswith(b"RIFF"):
        # Opening a WebP reserves its pixels, so under the ceiling a large one would seem damaged.
        return read_header(file)
    with under_ceiling(settings):
        return read_header(file)


def _check_header(header: Header, settings: GatewaySettings) -> None:
    pixels = header.width * header.height
    limit = settings.max_image_pixels
    if header.format == "WEBP" and pixels > limit // 2:  # its decoder takes 16 bytes a pixel
        reason = f"over the limit of {limit // 2} for WebP (half of --max-image-pixels)"
        raise BadImage(f"has {pixels} pixels, {reason}")
    if pixels > limit:
        raise BadImage(f"has {pixels} pixels, over the limit of {limit} (--max-image-pixels)")
    if max(header.width, header.height) > _LONGEST_SIDE:
        raise BadImage(f"has a side of over {_LONGEST_SIDE} pixels")
