"""The transforms that change the scale, the type or the layout of a field, and draw nothing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.errors import DataError, PipelineError, whole_number
from stoker.runtime.ragged import Array
from stoker.transforms import arrays, fields
from stoker.transforms.arguments import numbers
from stoker.transforms.base import OnImages, Transform
from stoker.transforms.fields import Key, Path

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = ("bool", *_INTEGERS, "bfloat16", "float16", "float32", "float64")


class _AnyShape(Transform):
    """It does the same to a sample and to a batch."""

    def changed(self, array: Any) -> Any:
        raise NotImplementedError

    def sample(self, element: Any, draws: Array) -> Any:
        path = self.path(element)
        value = fields.get(element, path)
        if arrays.is_loose(value):
            result = arrays.gathered([self.changed(arrays.as_array(each, self.name)) for each in value])
        else:
            result = self.changed(arrays.as_array(value, self.name))
        # A row of a column is a NumPy scalar, and so this must be too.
        return fields.put(element, path, result[()] if isinstance(result, np.ndarray) and not result.ndim else result)

    def batch(self, element: Any, draws: Array) -> Any:
        return self.sample(element, draws)


class Normalize(_AnyShape):
    """`(image - mean) / std`, with one number for all channels or one for each. The result is floats.

    With `scale`, integers are first brought to [0, 1]. By default uint8 and uint16 are, unless a mean or a std is
    above 1, and so is in the image's own units.
    """

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        *,
        scale: bool | None = None,
        key: Key | None = None,
    ) -> None:
        self.mean, self.std, self.scale = numbers("mean", mean), numbers("std", std), scale
        if min(self.std) <= 0:
            raise PipelineError(f"std must be above 0, but is {std!r}.")
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise PipelineError(f"mean has {len(self.mean)} values and std {len(self.std)}. Give one for each channel.")
        super().__init__(key)

    def changed(self, array: Any) -> Any:
        xp, channels = arrays.namespace(array), max(len(self.mean), len(self.std))
        if channels > 1 and tuple(array.shape[-1:]) != (channels,):
            raise DataError(
                f"Normalize has values for {channels} channels, but the last axis of shape {tuple(array.shape)} has "
                "another size. Give one for each channel, and apply ChannelsFirst() after it."
            )
        scales = arrays.is_pixels(array) and max(self.mean + self.std) <= 1 if self.scale is None else self.scale
        # The channels of a whole row of pixels are one axis, since a loop over three numbers is slow.
        width = array.shape[-2] if array.ndim > 2 and channels > 1 else 1
        rows = xp.reshape(array, (*array.shape[:-2], width * channels)) if width > 1 else array
        row = _repeated(self.mean, self.std, arrays.white(array) if scales else 1.0, width)
        mean, std = (
            arrays.beside(part, array, xp.float64 if array.dtype == xp.float64 else xp.float32) for part in row
        )

        def normalized(piece: Any) -> Any:
            values = arrays.as_float(piece) - mean
            values /= std
            return xp.astype(values, array.dtype, copy=False) if arrays.is_float(array) else values

        return xp.reshape(arrays.in_pieces(normalized, rows) if rows.ndim > 1 else normalized(rows), array.shape)


@functools.lru_cache(64)
def _repeated(mean: tuple[float, ...], std: tuple[float, ...], unit: float, width: int) -> Array:
    return np.tile(np.stack(np.broadcast_arrays(mean, std)) * unit, width)


class Cast(_AnyShape):
    """Converts to `dtype`: a name, or a type of NumPy, torch or JAX. With `scale`, white stays white.

    White is 1 for floats, and the largest value for integers.
    """

    def __init__(self, dtype: Any, scale: bool = False, *, key: Key | None = None) -> None:
        self.dtype, self.scale = _type_name(dtype), bool(scale)
        super().__init__(key)

    def changed(self, array: Any) -> Any:
        xp = arrays.namespace(array)
        dtype = getattr(xp, self.dtype, None)
        if dtype is None:
            raise PipelineError(
                f"Cast cannot make {self.dtype} from a {type(array).__name__}, whose library lacks that type. Put "
                "to_device() after it, so that it runs on torch or JAX, or cast to another type."
            )
        white = float(xp.iinfo(dtype).max) if self.dtype in _INTEGERS else 1.0
        if not self.scale or white == arrays.white(array):
            return xp.astype(array, dtype)
        values = xp.astype(array, dtype) if self.dtype == "float64" else arrays.as_float(array)
        return arrays.rounded_to(values / (arrays.white(array) / white), dtype)


def _type_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in _TYPES and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = ""
    if name not in _TYPES:
        raise PipelineError(f"dtype must be one of {', '.join(_TYPES)}, but is {dtype!r}.")
    return name


class ChannelsFirst(OnImages):
    """`(height, width, channels)` becomes `(channels, height, width)`. A grey image gains its one channel."""

    def __init__(self, *, key: Key | None = None) -> None:
        super().__init__(key)

    def images(self, images: Any, draws: Array) -> Any:
        images = images[..., None] if images.ndim == 3 else images
        return arrays.contiguous(arrays.namespace(images).permute_dims(images, (0, 3, 1, 2)))


class OneHot(_AnyShape):
    """Turns each class number into `num_classes` float32 values, on a new last axis."""

    def __init__(self, num_classes: int, *, key: Key | None = None) -> None:
        self.num_classes = whole_number("num_classes", num_classes, 1)
        super().__init__(key)

    def path(self, element: Any) -> Path:
        return fields.locate(element, self.key, fields.LABEL, self.name)

    def count(self, element: Any, after_batch: bool = False) -> int | None:
        shape = getattr(fields.get(element, self.path(element)), "shape", ())
        return int(shape[0]) if shape else None

    def changed(self, array: Any) -> Any:
        return one_hot(array, self.num_classes, self.name)


def one_hot(labels: Any, classes: int, who: str) -> Any:
    xp = arrays.namespace(labels)
    hot = labels[..., None] == arrays.beside(np.arange(classes), labels)
    # On a device this waits for the labels. The alternative is to train on a row of zeros in silence.
    if not arrays.is_traced(labels) and not bool(xp.all(xp.any(hot, axis=-1))):
        bad = np.setdiff1d(labels.tolist(), np.arange(classes))[0]
        raise DataError(
            f"{who} was given the label {float(bad):.15g}, but with num_classes={classes} labels are whole numbers "
            f"from 0 to {classes - 1}. Raise num_classes, or filter out such labels."
        )
    return xp.astype(hot, xp.float32)
