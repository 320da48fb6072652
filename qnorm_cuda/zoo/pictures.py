"""From an image file, as people save them, to what a viewer would show, in 8-bit RGB."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from .examples import Unreadable

MOST_PIXELS = 80_000_000
MOST_ASPECT = 100  # resizing the short side of a thinner strip would take gigabytes
# Pillow knows more, but hands some of them, such as EPS, to other programs to run.
FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF", "WEBP")
FEWER_BITS = 1 / 4  # of white: a 16-bit picture that stays under it may have 8 to 14 bits
PHOTOMETRIC = TiffImagePlugin.PHOTOMETRIC_INTERPRETATION
TOO_LARGE = f"over the limit of {MOST_PIXELS // 10**6} megapixels: shrink it"


def read_picture(path: Path) -> Image.Image:
    Image.init()
    # Pillow's own TIFF decoder scrambles some layouts, such as 16 bits in separate planes.
    usual, TiffImagePlugin.READ_LIBTIFF = TiffImagePlugin.READ_LIBTIFF, True
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
        with picture:
            _check_size(*picture.size)
            is_deep = ";16" in str(picture.tile) and picture.format in ("PNG", "TIFF")
            # Pillow inverts a TIFF file whose 0 is white only if it has 8 bits or fewer.
            tags = getattr(picture, "tag_v2", {})
            is_inverted = picture.mode[0] in "IF" and tags.get(PHOTOMETRIC) == 0
            rgb = to_rgb(ImageOps.exif_transpose(picture))
        if is_deep and 0 < np.asarray(rgb).max() <= 256 * FEWER_BITS:
            raise Unreadable(
                "it has 16 bits, but its values would fit in 14: rescale it, or save it with 8 bits"
            )
        return ImageOps.invert(rgb) if is_inverted else rgb
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(TOO_LARGE) from None
    except UnidentifiedImageError:
        if not path.stat().st_size:
            raise Unreadable("the file is empty") from None
        raise Unreadable("damaged, or in a format that is not read: save it as PNG") from None
    except Exception as error:  # each decoder has its own ways to fail
        cause = getattr(error, "strerror", None) or f"damaged ({error})"
        raise Unreadable(cause) from error
    finally:
        TiffImagePlugin.READ_LIBTIFF = usual


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise Unreadable(f"{width}×{height} is {TOO_LARGE}")
    if max(width, height) > MOST_ASPECT * min(width, height):
        raise Unreadable(f"{width}×{height} is over {MOST_ASPECT} times as long as wide: crop it")


def to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode[0] in "IF":
        picture = _to_eight_bits(picture)
    if picture.has_transparency_data:
        # The colour under a transparent pixel is arbitrary, and no viewer shows it.
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _to_eight_bits(picture: Image.Image) -> Image.Image:
    """A 16-bit or float picture scaled to 8 bits. Pillow's own conversion would clip it."""
    values, white = np.asarray(picture, np.float32), 1 if picture.mode == "F" else 65535
    least, most = values.min(), values.max()
    if not 0 <= least <= most <= white or 0 < most <= white / 257:
        raise Unreadable(
            f"its values run from {least:g} to {most:g}, in a form whose white is {white}: "
            "rescale it, or save it with 8 bits"
        )
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
