"""Images, through Pillow. Channels and values stay as they are stored, since masks and depth maps are images too."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.extras import need
from stoker.formats.loading import kinds
from stoker.formats.loading.limits import Allowance, damaged
from stoker.runtime.palette import colours_of, with_colours
from stoker.runtime.ragged import Array

# Pillow knows many more, among them PostScript, for which it would start another program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
# As arrays, these could not be told from RGB, RGBA or grey with alpha.
_CONVERSIONS = {"CMYK": "RGB", "YCbCr": "RGB", "LAB": "RGB", "RGBX": "RGB", "RGBa": "RGBA", "PA": "RGBA"}
_SUBFILE_TYPE, _IS_THUMBNAIL = 254, 1

KIND = next(kind for kind in kinds.KINDS if kind.name == "image")
EXTENSIONS = tuple(KIND.extensions.split())


def pillow() -> Any:
    return need("PIL.Image", "images", "Reading an image")


def decode_image(data: bytes, name: str) -> Array:
    return _decoded(data, name, lambda image: _pixels(image, name, Allowance(name, len(data))))


def decode_rgb(data: bytes, name: str, check_size: Callable[[int, int], None]) -> Array:
    """The first page or frame. `check_size` sees its height and width before any pixel is decoded."""
    return _decoded(data, name, as_rgb, check_size)


def as_rgb(image: Any) -> Array:
    """What `convert("RGB")` gives, without its warning that a palette's transparency is dropped."""
    image.load()
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _decoded(
    data: bytes, name: str, pixels: Callable[[Any], Array], check_size: Callable[[int, int], None] | None = None
) -> Array:
    library = pillow()
    try:
        with _open(library, data) as image:
            if check_size:
                check_size(image.height, image.width)
            if image.format != "PNG":
                return pixels(image)
            image.verify()  # Decoding skips the checksums of the pixels, and verifying uses the image up.
        with _open(library, data) as image:
            return pixels(image)
    except (library.DecompressionBombError, library.DecompressionBombWarning) as error:
        what = f"it has too many pixels. {error} If the file is sound, raise PIL.Image.MAX_IMAGE_PIXELS."
        raise damaged(name, what) from None
    except library.UnidentifiedImageError:
        what = f"it starts with {data[:16]!r}, and has no sound header of {', '.join(_FORMATS)}"
        raise damaged(name, f"{what}. Copy or download the file again.", 0) from None
    except DataError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise broken(name, error) from error


def broken(name: str, why: object) -> DataError:
    return damaged(name, f"the image is damaged ({why}). Copy or download the file again.")


def _open(library: Any, data: bytes) -> Any:
    library.init()
    return library.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in library.OPEN])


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
        return with_colours(pixels, colours_of(image)) if image.mode == "P" else pixels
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
