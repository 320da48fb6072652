"""From an image file, as people save them, to what a viewer would show, in 8-bit RGB."""

import re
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
RESCALE = "rescale it, or save it with 8 bits"


def read_picture(path: Path) -> Image.Image:
    Image.init()
    # Pillow's own TIFF decoder scrambles some layouts, such as 16 bits in separate planes.
    usual, TiffImagePlugin.READ_LIBTIFF = TiffImagePlugin.READ_LIBTIFF, True
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
        with picture:
            width, height = picture.size
            if width * height > MOST_PIXELS:
                raise Unreadable(f"{width}×{height} is {TOO_LARGE}")
            if max(picture.size) > MOST_ASPECT * min(picture.size):
                raise Unreadable(f"it is over {MOST_ASPECT} times as long as wide: crop it")
            return to_rgb(picture, upright=True)
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise Unreadable("empty, damaged, or in a format that is not read: use PNG") from None
    except Exception as error:  # each decoder has its own ways to fail
        raise Unreadable(getattr(error, "strerror", None) or f"damaged ({error})") from error
    finally:
        TiffImagePlugin.READ_LIBTIFF = usual


def to_rgb(picture: Image.Image, upright: bool = False) -> Image.Image:
    """With `upright`, it is turned as its EXIF orientation says."""
    # Pillow brings 16-bit colour to 8 bits as it decodes, and only the file's layout tells.
    is_deep = re.search(r";16[BLN]", str(getattr(picture, "tile", ""))) or picture.mode[0] == "I"
    # It inverts a TIFF file whose 0 is white only if that has 8 bits or fewer.
    is_inverted = getattr(picture, "tag_v2", {}).get(PHOTOMETRIC) == 0
    picture = ImageOps.exif_transpose(picture) if upright else picture
    if picture.mode[0] in "IF":  # its own conversion would clip these
        values, white = np.asarray(picture, np.float32), 1 if picture.mode == "F" else 65535
        least, most = values.min(), values.max()
        if not 0 <= least <= most <= white or 0 < most <= white / 257:
            raise Unreadable(f"its values run from {least:g} to {most:g}, not {white}: {RESCALE}")
        picture = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
        picture = ImageOps.invert(picture) if is_inverted else picture
    if is_deep and 0 < np.asarray(picture.convert("RGB")).max() <= 256 * FEWER_BITS:
        raise Unreadable(f"it has 16 bits, but its values would fit in 14: {RESCALE}")
    if picture.has_transparency_data:
        # The colour under a transparent pixel is arbitrary, and no viewer shows it.
        white_page = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white_page, picture.convert("RGBA"))
    return picture.convert("RGB")
