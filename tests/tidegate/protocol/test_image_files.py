import io
import random
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.images import claiming_size, picture, saved
from tidegate.protocol.image_files import BadImage, read_header, read_image, upright_size

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.Image", "ignore:::PIL.TiffImagePlugin")

RED, WHITE = (255, 0, 0), (255, 255, 255)
SIZE = (24, 16)


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8))


def filled(mode, colour):
    return Image.new(mode, SIZE, colour)


def palette():
    image = filled("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


def animation(format):
    return saved(filled("RGB", RED), format, save_all=True, append_images=[filled("RGB", "blue")])


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        *((picture("red", SIZE, format), RED) for format in ("PNG", "JPEG", "WEBP", "GIF")),
        *((animation(format), RED) for format in ("PNG", "MPO", "WEBP", "GIF")),
        (saved(filled("RGB", RED), "JPEG", progressive=True), RED),
        (saved(filled("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
        (saved(filled("RGBA", (0, 0, 0, 0))), WHITE),
        (saved(filled("RGBA", (255, 0, 0, 128)), "WEBP"), (255, 127, 127)),
        (saved(filled("LA", (0, 0))), WHITE),
        (saved(filled("RGB", RED), transparency=RED), WHITE),
        (saved(palette()), RED),
        (saved(palette(), transparency=1), WHITE),
        (saved(palette(), "GIF", transparency=1), WHITE),
        (saved(filled("1", 1)), WHITE),
        (saved(filled("I;16", 0x4000)), (64, 64, 64)),
        (saved(filled("I;16", 0x4000), transparency=0x4000), WHITE),
        (saved(filled("RGB", RED), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"), RED),
    ],
    ids=lambda _: "",
)
def test_a_file_reads_as_a_viewer_shows_it(file, colour):
    image = read_image(file)
    assert (image.mode, image.size, upright_size(file)) == ("RGB", SIZE, SIZE)
    assert image.getpixel((3, 3)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_each_orientation_is_set_upright(format):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(noise(), format, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert upright_size(file) == expected.size
        assert read_image(file).tobytes() == expected.tobytes()


@pytest.mark.parametrize("format", ["BMP", "TIFF", "EPS"])
def test_other_formats_are_never_opened(format):
    with pytest.raises(BadImage, match="is not a PNG"):
        read_header(saved(noise(), format))


def test_pixels_are_counted_without_decoding():
    assert read_header(claiming_size(10_000, 12_000)) == ("PNG", 10_000, 12_000)
    with pytest.raises(BadImage, match="pixels"):
        read_header(claiming_size(100_000, 100_000))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_that_passes_the_gateway_reads_on_the_worker(format):
    whole = saved(noise(), format)
    with pytest.raises(BadImage):
        upright_size(whole[: len(whole) * 9 // 10])
    draws = random.Random(0)
    for _ in range(100):
        file = bytearray(whole)
        file[draws.randrange(len(file))] = draws.randrange(256)
        try:
            size = upright_size(bytes(file))
        except BadImage:
            continue
        assert read_image(bytes(file)).size == size


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_tags_that_overlap_take_no_more_memory_than_a_few_copies_of_the_file(format):
    count, size = 200, 1 << 20
    head = b"II*\0" + struct.pack("<LH", 8, count)
    start = len(head) + 12 * count + 4
    tags = [struct.pack("<HHLL", 40_000 + index, 7, size, start) for index in range(count)]
    file = saved(noise(), format, exif=head + b"".join(tags) + bytes(4 + size))
    tracemalloc.start()
    try:
        assert upright_size(file) == SIZE
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(file)
