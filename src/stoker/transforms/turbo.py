"""Finds the libjpeg-turbo that Pillow has loaded, and trusts it only once it has given Pillow's own pixels."""

from __future__ import annotations

import functools
import io
import os
import re
from typing import Any, NamedTuple

import numpy as np

from stoker import _native
from stoker.extras import MissingExtra, need
from stoker.formats.loading import images
from stoker.transforms import kernels
from stoker.transforms.kernels import Axis

_OLDEST = (2, 1)  # Before it, skipping rows could give wrong pixels or crash.
_UNKNOWN = (3, 3)  # From it on, the library may be laid out otherwise inside, and so unpacks all files itself.


class Codec(NamedTuple):
    library: _native.JpegLibrary | None
    description: str  # for people: what decodes JPEG files, and why


@functools.cache
def codec() -> Codec:
    try:
        core = need("PIL._imaging", "images", "Reading an image")
    except MissingExtra as error:
        return Codec(None, f"none: {error}")
    version = getattr(core, "libjpeg_turbo_version", None) or ""
    release = tuple(map(int, re.findall(r"\d+", version)))
    try:
        if release < _OLDEST:
            raise RuntimeError("it was not built with libjpeg-turbo 2.1 or later")
        library = _native.JpegLibrary(os.fsencode(core.__file__), release < _UNKNOWN)
        _try_out(library, images.pillow())
    except RuntimeError as error:
        return Codec(None, f"Pillow, which is slower and finds less damage, since {error}")
    return Codec(library, f"libjpeg-turbo {version}, from Pillow")


def _try_out(library: _native.JpegLibrary, pillow: Any) -> None:
    file = io.BytesIO()
    pillow.fromarray((np.arange(56 * 72 * 3) ** 2 % 251).astype(np.uint8).reshape(56, 72, 3)).save(file, "JPEG")
    whole, crop = file.getvalue(), np.zeros((13, 20, 3), np.uint8)
    table = kernels.table([(Axis(56, 19, 13, 13, 0, 13), Axis(72, 32, 20, 20, 0, 20))] * 2)
    faults = library.decode([whole, whole[:-40]], table, False, [crop, crop.copy()])
    with pillow.open(file) as image:
        if [fault[:2] for fault in faults] != [(1, True)] or (crop != np.asarray(image)[19:32, 32:52]).any():
            raise RuntimeError("its libjpeg-turbo gave a wrong result in a trial")
