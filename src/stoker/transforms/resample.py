"""Moves pixels as a `Geometry` says: crops, pads, resizes with Pillow's filters, and flips."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.errors import PipelineError
from stoker.runtime.ragged import Array
from stoker.transforms import arrays


class Geometry(NamedTuple):
    """A box of the image is cut out, resized, and then mirrored. Filters see nothing outside the box.

    Only a box that is not resized may reach past the image, and what lies there is 0.
    """

    top: int
    left: int
    height: int
    width: int
    out_height: int
    out_width: int
    flip_x: bool = False  # left and right change places
    flip_y: bool = False

    @property
    def resizes(self) -> bool:
        return (self.height, self.width) != (self.out_height, self.out_width)

    def lies_within(self, height: int, width: int) -> bool:
        return 0 <= self.top <= height - self.height and 0 <= self.left <= width - self.width


def _triangle(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)  # type: ignore[no-any-return]


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


_NAMES = {"nearest": "nearest", "nearest-exact": "nearest", "bilinear": "bilinear", "bicubic": "bicubic"}
_PILLOW_NUMBERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def interpolation_name(given: Any) -> str:
    """From a name, or from torchvision's or Pillow's constant for it."""
    value = getattr(given, "value", given)
    name = _PILLOW_NUMBERS.get(value) if type(value) is int else _NAMES.get(str(value).lower())
    if name is None:
        raise PipelineError(f'interpolation must be "nearest", "bilinear" or "bicubic", but is {given!r}.')
    return name


def resampled(images: Any, geometries: Sequence[Geometry], interpolation: str, antialias: bool) -> Any:
    """`images` is `(n, height, width, ...)`, and each has a geometry. All those have one output size."""
    if not isinstance(images, np.ndarray):
        return _by_taps(images, geometries, interpolation, antialias)
    # One image at a time stays in the processor's cache.
    first = geometries[0]
    out = np.empty((len(images), first.out_height, first.out_width, *images.shape[3:]), images.dtype)
    for row, geometry in enumerate(geometries):
        out[row] = _of_numpy(images[row], geometry, interpolation, antialias)
    return out


def resampled_one(image: Any, geometry: Geometry, interpolation: str, antialias: bool) -> Any:
    if not isinstance(image, np.ndarray):
        return _by_taps(image[None, ...], [geometry], interpolation, antialias)[0, ...]
    result = _of_numpy(image, geometry, interpolation, antialias)
    return result.copy() if np.may_share_memory(result, image) else np.ascontiguousarray(result)


def _of_numpy(image: Array, geometry: Geometry, interpolation: str, antialias: bool) -> Array:
    """It may be a view of the image."""
    top, left, height, width = geometry[:4]
    if geometry.lies_within(*image.shape[:2]):
        image = image[top : top + height, left : left + width]
        geometry = Geometry(0, 0, *geometry[2:])
        if not geometry.resizes:
            return image[:: -1 if geometry.flip_y else 1, :: -1 if geometry.flip_x else 1]
    return _by_taps(image[None], [geometry], interpolation, antialias)[0]  # type: ignore[no-any-return]


def _by_taps(images: Any, geometries: Sequence[Geometry], interpolation: str, antialias: bool) -> Any:
    """Across and then down, and integers are rounded in between, as Pillow does it."""
    xp = arrays.namespace(images)
    top, left, height, width, _, _, flip_x, flip_y = np.array(geometries, np.int64).T
    first, swap = geometries[0], (0, 2, 1, *range(3, images.ndim))
    across = _taps(left, width, first.out_width, flip_x, interpolation, antialias)
    down = _taps(top, height, first.out_height, flip_y, interpolation, antialias)
    narrowed = xp.permute_dims(_rows(xp.permute_dims(images, swap), *across), swap)
    return _rows(narrowed, *down)


def _taps(
    starts: Array, lengths: Array, size: int, flips: Array, interpolation: str, antialias: bool
) -> tuple[Array, Array | None]:
    """Which input rows make each output row, and with what weights, both as `(taps, n, size)`.

    There are no weights where rows are only picked.
    """
    places = np.where(flips[:, None], np.arange(size)[::-1], np.arange(size))
    starts, lengths = starts[:, None], lengths[:, None]
    if interpolation == "nearest" or (lengths == size).all():
        return (starts + (2 * places + 1) * lengths // (2 * size))[None], None
    scale = lengths / size
    centres = (places + 0.5) * scale
    stretch = np.maximum(scale, 1) if antialias else np.ones_like(scale)
    reach = stretch * (1 if interpolation == "bilinear" else 2)
    rows = np.floor(centres - reach + 0.5) + np.arange(np.ceil(2 * reach.max()))[:, None, None]
    distance = np.abs(rows + 0.5 - centres) / stretch
    # Without antialiasing it is torch's cubic, which is sharper than Pillow's and repeats the edge.
    weights = _triangle(distance) if interpolation == "bilinear" else _cubic(distance, -0.5 if antialias else -0.75)
    if antialias:
        weights *= (rows >= 0) & (rows < lengths)
    # A tap with no weight reads a row that counts anyway, so that it cannot spread a NaN.
    rows = np.clip(np.where(weights == 0, np.floor(centres), rows), 0, lengths - 1)
    return starts + rows.astype(np.int64), weights / weights.sum(axis=0)


def _rows(images: Any, rows: Array, weights: Array | None) -> Any:
    """Replaces axis 1 of `images` with weighted sums of its rows."""
    xp = arrays.namespace(images)
    count, height, *rest = images.shape
    shape = (count, rows.shape[2], *rest)
    table = xp.reshape(images, (count * height, math.prod(rest)))
    outside = (rows < 0) | (rows >= height)
    rows = np.clip(rows, 0, height - 1) + height * np.arange(count)[:, None]
    picks = arrays.beside(rows.reshape(len(rows), -1), images)
    if weights is None:
        picked = xp.take(table, picks[0, :], axis=0)
        if outside.any():
            picked = xp.where(arrays.beside(outside.reshape(-1, 1), images), xp.zeros_like(picked), picked)
        return xp.reshape(picked, shape)
    table = arrays.as_float(table)
    shares = arrays.beside(weights.reshape(len(rows), -1, 1), table, table.dtype)
    total = xp.take(table, picks[0, :], axis=0) * shares[0, ...]
    for tap in range(1, len(rows)):
        total += xp.take(table, picks[tap, :], axis=0) * shares[tap, ...]
    return xp.reshape(arrays.rounded_to(total, images.dtype), shape)
