"""A ceiling on the memory that decoding one image may take, whatever its file holds.

The limits on pixels and bytes keep ordinary files below it. A file made for the purpose could
take more, by its metadata or its coding tables.
"""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gateway.settings import GatewaySettings

_BYTES_PER_PIXEL = 9  # the most that a decoder takes is 8, for a progressive CMYK JPEG
_COPIES_OF_FILE = 4
_SPARE_BYTES = 64 << 20
_SIZES = Path("/proc/self/statm")

_is_enforced = False


def enforce_ceiling() -> None:
    """Only for a process that does one thing at a time, since the limit is on all of it."""
    global _is_enforced
    _is_enforced = _SIZES.exists()


@contextmanager
def under_ceiling(settings: GatewaySettings) -> Iterator[None]:
    """Within this, an allocation that would pass it fails."""
    if not _is_enforced:
        yield
        return
    in_use = int(_SIZES.read_text().split()[0]) * resource.getpagesize()
    for_pixels = _BYTES_PER_PIXEL * settings.max_image_pixels
    ceiling = in_use + for_pixels + _COPIES_OF_FILE * settings.max_image_size + _SPARE_BYTES
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft != resource.RLIM_INFINITY:
        ceiling = min(ceiling, soft)
    resource.setrlimit(resource.RLIMIT_AS, (ceiling, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
