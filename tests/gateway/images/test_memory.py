"""No image within the limits takes a gateway more memory than they allow for."""

import asyncio
import functools
import struct

import pytest
from PIL import Image

from gateway.api.parsing_child import ParsingChild
from gateway.api.validation.catalog import Catalog
from gateway.images import memory
from gateway.images.files import checked
from gateway.settings import GatewaySettings
from tests.support.images import claiming_size, picture, saved
from tidegate.protocol.image_files import BadImage


def test_a_webp_may_have_half_the_pixels():
    settings = GatewaySettings(max_image_pixels=800)
    assert checked(picture(size=(20, 20), format="WEBP"), settings).width == 20
    assert checked(picture(size=(40, 20), format="PNG"), settings).width == 40
    with pytest.raises(BadImage, match="420 pixels, over the limit of 400 for WebP"):
        checked(picture(size=(21, 20), format="WEBP"), settings)


@pytest.mark.parametrize("size", [(60_000_000, 1), (1, 65_536)])
def test_a_line_is_refused_before_it_is_decoded(size):
    with pytest.raises(BadImage, match="has a side of over 65535 pixels"):
        checked(claiming_size(*size), GatewaySettings())


def outcome(settings, file, catalog):
    """Runs in the child."""
    memory._SPARE_BYTES = 4 << 20  # so that small files show what large ones would
    try:
        return checked(file, settings).width
    except BadImage as flaw:
        return str(flaw)


def with_empty_segments(jpeg, count):
    """Pillow keeps about 30 bytes for each byte of these."""
    return jpeg[:2] + (b"\xff\xe5" + struct.pack(">H", 2)) * count + jpeg[2:]


def outcomes_in_the_child(settings, files):
    async def outcomes():
        child = ParsingChild()
        try:
            return [
                await child.run(functools.partial(outcome, settings), each, Catalog({}, settings))
                for each in files
            ]
        finally:
            child._process.kill()
            child._process.communicate()

    return asyncio.run(outcomes())


@pytest.mark.slow
def test_the_child_decodes_the_costliest_ordinary_files_but_stops_one_that_takes_more():
    settings = GatewaySettings(max_image_pixels=2000 * 2000, max_image_size=1 << 20)
    jpeg = saved(Image.new("CMYK", (2000, 2000)), "JPEG", progressive=True, subsampling=0)
    webp = saved(Image.new("RGBA", (2000, 1000)), "WEBP", lossless=True, method=0)
    files = [jpeg, with_empty_segments(jpeg, 250_000), webp]

    of_jpeg, of_bloated, of_webp = outcomes_in_the_child(settings, files)
    assert (of_jpeg, of_webp) == (2000, 2000)
    assert of_bloated in ("takes too much memory to decode", "is damaged or cut short")


@pytest.mark.slow
def test_the_ceiling_holds_before_the_pixels_are_counted():
    settings = GatewaySettings(max_image_pixels=100, max_image_size=1 << 20)
    bloated = with_empty_segments(picture(format="JPEG"), 250_000)
    webp = saved(Image.new("RGB", (2000, 2000)), "WEBP", lossless=True, method=0)

    of_bloated, of_webp = outcomes_in_the_child(settings, [bloated, webp])
    assert of_bloated == "takes too much memory to decode"
    assert of_webp.startswith("has 4000000 pixels")
