"""Image files, as people save them."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile

from qnorm_cuda.zoo.examples import Unreadable
from qnorm_cuda.zoo.pictures import read_picture, to_rgb

# Few colours, so that a palette holds them, and no symmetry, so that any turn shows.
RGB = np.random.default_rng(0).choice(np.uint8([0, 90, 255]), (6, 8, 3))
GREY = RGB[..., :1].repeat(3, axis=2)


def saved(path, picture, **options):
    picture.save(path, **options)
    return np.asarray(read_picture(path))


def png_chunk(kind, content):
    body = kind + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def png(width, height, bits=8, rows=b""):
    header = struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        ("a.png", "RGB", RGB),
        ("a.bmp", "RGB", RGB),
        ("a.png", "RGBA", RGB),
        ("a.tif", "CMYK", RGB),
        ("a.png", "L", GREY),
        ("a.png", "LA", GREY),
    ],
)
def test_colour_modes(tmp_path, name, mode, expected):
    assert (saved(tmp_path / name, Image.fromarray(expected).convert(mode)) == expected).all()


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_a_palette(tmp_path, name):
    assert (saved(tmp_path / name, Image.fromarray(RGB).quantize(32)) == RGB).all()


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    picture = Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK")
    assert np.allclose(saved(tmp_path / "a.jpg", picture, quality=100), (200, 30, 90), atol=2)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<u2")])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(tmp_path, name, dtype):
    picture = Image.fromarray((GREY[..., 0].astype(int) * 257).astype(dtype))
    assert (saved(tmp_path / name, picture) == GREY).all()


def test_sixteen_bit_colour(tmp_path):
    rows = b"".join(b"\0" + row.tobytes() for row in (RGB.astype(int) * 257).astype(">u2"))
    (tmp_path / "a.png").write_bytes(png(8, 6, 16, rows))
    assert (np.asarray(read_picture(tmp_path / "a.png")) == RGB).all()


def test_floats_between_0_and_1(tmp_path):
    assert (
        saved(tmp_path / "a.tif", Image.fromarray(GREY[..., 0] / np.float32(255))) == GREY
    ).all()


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_eight_bit_values_in_a_deeper_form_are_refused(tmp_path, dtype):
    with pytest.raises(Unreadable, match="values run from 0 to 255"):
        saved(tmp_path / "a.tif", Image.fromarray(GREY[..., 0].astype(dtype)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_other_layouts_of_a_tiff(tmp_path, dtype):
    white = np.iinfo(dtype).max
    values = RGB.astype(dtype) * (white // 255)
    planes = {"photometric": "rgb", "planarconfig": "separate"}
    tifffile.imwrite(tmp_path / "a.tif", values.transpose(2, 0, 1), **planes)
    tifffile.imwrite(tmp_path / "b.tif", white - values[..., 0], photometric="miniswhite")
    assert (np.asarray(read_picture(tmp_path / "a.tif")) == RGB).all()
    assert (np.asarray(read_picture(tmp_path / "b.tif")) == GREY).all()


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_fewer_bits_in_a_file_of_sixteen_are_not_taken_for_a_dark_picture(tmp_path, bits):
    values = (RGB.astype(int) * (2**bits - 1) // 255).astype(">u2")
    Image.fromarray(values[..., 0].astype("<u2")).save(tmp_path / "grey.png")
    (tmp_path / "rgb.png").write_bytes(png(8, 6, 16, b"".join(b"\0" + r.tobytes() for r in values)))
    for name in ("grey.png", "rgb.png"):
        with pytest.raises(Unreadable, match="would fit in 14"):
            read_picture(tmp_path / name)


def test_a_data_sets_own_picture_of_twelve_bits_is_not_taken_for_a_dark_one():
    with pytest.raises(Unreadable, match="would fit in 14"):
        to_rgb(Image.fromarray(GREY[..., 0].astype(np.uint16) * 16))


def test_transparency_is_laid_on_white(tmp_path):
    assert (saved(tmp_path / "a.png", Image.new("RGBA", (2, 2), (9, 9, 9, 0))) == 255).all()
    assert (saved(tmp_path / "b.png", Image.new("P", (2, 2)), transparency=0) == 255).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("pixels", [GREY, GREY[..., 0]], ids=["RGB", "L"])
def test_exif_rotation_is_applied(tmp_path, name, orientation, turns, pixels):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100} if name == "a.jpg" else {}
    found = saved(tmp_path / name, Image.fromarray(np.rot90(pixels, turns)), exif=exif, **options)
    assert np.allclose(found, GREY, atol=3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "format that is not read"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "format that is not read"),
        (png(8, 6, rows=bytes(range(150)))[:60], "damaged"),
    ],
)
def test_an_unreadable_file_gives_its_cause(tmp_path, content, cause):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(Unreadable, match=cause):
        read_picture(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ((9000, 9000), "9000×9000 is over the limit of 80 megapixels"),
        ((12000, 12000), "limit of 80 megapixels"),
        ((60000, 60000), "limit of 80 megapixels"),
        ((1, 50000), "100 times as long"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path, monkeypatch, size, cause):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    (tmp_path / "a.png").write_bytes(png(*size))
    with pytest.raises(Unreadable, match=cause):
        read_picture(tmp_path / "a.png")
