"""Images, through Pillow. Channels and values stay as they are stored, since masks and depth maps are images too."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.extras import need
from stoker.formats.loading.limits import Allowance, damaged
from stoker.runtime.ragged import Array

# Pillow knows many more, among them PostScript, for which it would start another program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
# As arrays, these could not be told from RGB, RGBA or grey with alpha.
_CONVERSIONS = {"CMYK": "RGB", "YCbCr": "RGB", "LAB": "RGB", "RGBX": "RGB", "RGBa": "RGBA", "PA": "RGBA"}
_SUBFILE_TYPE, _IS_THUMBNAIL = 254, 1


def decode_image(data: bytes, name: str) -> Array:
    pillow = need("PIL.Image", "images", "Reading an image")
    try:
        with _open(pillow, data) as image:
            if image.format != "PNG":
                return _pixels(image, name, Allowance(name, len(data)))
            image.verify()  # Decoding skips the checksums of the pixels, and verifying uses the image up.
        with _open(pillow, data) as image:
            return _pixels(image, name, Allowance(name, len(data)))
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        what = f"it has too many pixels. {error} If the file is sound, raise PIL.Image.MAX_IMAGE_PIXELS."
        raise damaged(name, what) from None
    except pillow.UnidentifiedImageError:
        what = f"it starts with {data[:16]!r}, and has no sound header of {', '.join(_FORMATS)}"
        raise damaged(name, f"{what}. Copy or download the file again.", 0) from None
    except DataError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise damaged(name, f"the image is damaged ({error}). Copy or download the file again.") from error


def _open(pillow: Any, data: bytes) -> Any:
    pillow.init()
    return pillow.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in pillow.OPEN])


def _pixels(image: Any, name: str, allowance: Allowance) -> Array:
    """The pages of a TIFF are a volume, and are stacked. Of an animation, this is the first frame."""
    first, pages = (image.size, image.mode), []
    for page in range(image.n_frames if image.format == "TIFF" else 1):
        if page:
            image.seek(page)
            if image.tag_v2.get(_SUBFILE_TYPE, 0) & _IS_THUMBNAIL:
                continue
            if (image.size, image.mode) != first:
                raise damaged(
                    name,
                    f"its pages cannot be stacked: page 0 is {first}, and page {page} is {image.size, image.mode}. "
                    "Choose among them with a function of your own, through stoker.register_loader.",
                )
        allowance.take(image.width * image.height * _pixel_bytes(image.mode))
        pages.append(page)
    if image.format == "TIFF":
        image.seek(0)
    pixels = _page(image)
    if len(pages) == 1:
        return pixels
    volume = np.empty((len(pages), *pixels.shape), pixels.dtype)
    volume[0] = pixels
    for place, page in enumerate(pages[1:], 1):
        image.seek(page)
        volume[place] = _page(image)
    return volume


def _pixel_bytes(mode: str) -> int:
    return 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4


def _page(image: Any) -> Array:
    image.load()  # Within NumPy's conversion, some errors would be swallowed.
    pixels = np.asarray(image.convert(_CONVERSIONS[image.mode]) if image.mode in _CONVERSIONS else image)
    if pixels.dtype == np.bool_:
        return pixels.view(np.uint8).astype(np.bool_)  # Pillow stores true as 255, which would survive a copy.
    return pixels.astype(pixels.dtype.newbyteorder("="))
