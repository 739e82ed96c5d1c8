"""The base of transforms that move pixels, which moves an element's boxes and masks in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from stoker.errors import DataError, PipelineError
from stoker.runtime import nests, ragged
from stoker.runtime.ragged import Array
from stoker.transforms import arrays, fields
from stoker.transforms.base import Transform
from stoker.transforms.fields import Key, Path
from stoker.transforms.resample import Geometry, interpolation_name, resampled

Keys: TypeAlias = Key | list[Key] | None
Size: TypeAlias = tuple[int, int]

_BOXES = fields.Role("boxes", (), arrays.axes, "boxes")
_MASKS = fields.Role("masks", (), arrays.axes, "masks")


class Geometric(Transform):
    """`geometry` needs no pixels, and `annotated` no image, so a fused path can make the image in its own way."""

    def __init__(
        self, key: Key | None, boxes: Keys, masks: Keys, antialias: bool, interpolation: Any = "bilinear", seed: int = 0
    ) -> None:
        super().__init__(key, seed)
        self.interpolation = interpolation_name(interpolation)
        self.antialias = bool(antialias)
        self.boxes, self.masks = _keys("boxes", boxes), _keys("masks", masks)
        named = [self.key, *self.boxes, *self.masks]
        if len(set(named)) < len(named):
            raise PipelineError(
                f"key, boxes and masks must name different fields, but are {key!r}, {boxes!r}, {masks!r}."
            )

    def geometry(self, height: int, width: int, draws: Array) -> Geometry:
        """What becomes of an image of this size, with the draws of one sample."""
        raise NotImplementedError

    def path(self, element: Any) -> Path:
        taken = self._paths(element, self.boxes, _BOXES) + self._paths(element, self.masks, _MASKS)
        return fields.locate(element, self.key, fields.IMAGE, self.name, taken)

    def sample(self, element: Any, draws: Array) -> Any:
        path = self.path(element)
        image = arrays.as_image(fields.get(element, path), self.name)
        height, width = image.shape[:2]
        geometry = self.geometry(height, width, draws)
        element = self.annotated(element, geometry, height, width)
        return fields.put(element, path, self._image(image, geometry))

    def annotated(self, element: Any, geometry: Geometry, height: int, width: int) -> Any:
        """One sample with its boxes and masks moved, and its image, which had this size, left as it is."""
        for path in self._paths(element, self.boxes, _BOXES):
            element = fields.put(element, path, self._boxes_of_one(fields.get(element, path), geometry))
        for path in self._paths(element, self.masks, _MASKS):
            element = fields.put(element, path, self._mask_of_one(fields.get(element, path), geometry, (height, width)))
        return element

    def batch(self, element: Any, draws: Array) -> Any:
        path = self.path(element)
        images = fields.get(element, path)
        if loose := arrays.is_loose(images):
            images = [arrays.as_image(image, self.name) for image in images]
            sizes = [(image.shape[0], image.shape[1]) for image in images]
        else:
            images = arrays.as_images(images, self.name)
            sizes = [(images.shape[1], images.shape[2])] * images.shape[0]
        if not sizes:
            raise DataError(f"{self.name} was given a batch with no images. Filter out empty batches first.")
        geometries = [self.geometry(*size, row) for size, row in zip(sizes, draws, strict=True)]
        for place in self._paths(element, self.boxes, _BOXES):
            element = fields.put(element, place, self._boxes_of_batch(fields.get(element, place), geometries))
        for place in self._paths(element, self.masks, _MASKS):
            element = fields.put(element, place, self._masks_of_batch(fields.get(element, place), geometries, sizes))
        if loose:
            return fields.put(element, path, arrays.gathered(list(map(self._image, images, geometries))))
        return fields.put(element, path, resampled(images, geometries, self.interpolation, self.antialias))

    def _paths(self, element: Any, keys: tuple[Key, ...], role: fields.Role) -> list[Path]:
        return [fields.locate(element, key, role, self.name) for key in keys]

    def _image(self, image: Any, geometry: Geometry) -> Any:
        return resampled(image[None, ...], [geometry], self.interpolation, self.antialias)[0, ...]

    def _boxes_of_one(self, value: Any, geometry: Geometry) -> Any:
        boxes = arrays.as_array(value, self.name)
        boxes = arrays.namespace(boxes).reshape(boxes, (0, 4)) if boxes.shape == (0,) else boxes
        moved = self._moved(boxes[None, ...], np.array([geometry]))[0, ...]
        return ragged.marked(moved) if ragged.is_row(value) else moved

    def _boxes_of_batch(self, value: Any, geometries: Sequence[Geometry]) -> Any:
        self._check_count("boxes", value, geometries)
        if isinstance(value, ragged.RaggedArray):
            each = np.repeat(np.array(geometries), value.lengths, axis=0)
            return ragged.trusted(self._moved(np.asarray(value.values), each), value.offsets)
        if isinstance(value, list) or arrays.is_loose(value):
            return _apart(list(map(self._boxes_of_one, value, geometries)), value)
        return self._moved(arrays.as_array(value, self.name), np.array(geometries))

    def _moved(self, boxes: Any, geometries: Array) -> Any:
        """`boxes` is `(n, ..., 4)`, with a row of `geometries` for each of the `n`."""
        if boxes.ndim < 2 or boxes.shape[-1] != 4:
            raise DataError(
                f"{self.name} needs boxes whose last axis is (x1, y1, x2, y2), in pixels, but a sample's have shape "
                f"{tuple(boxes.shape[1:])}. Reshape them to (count, 4) first."
            )
        xp, boxes = arrays.namespace(boxes), arrays.as_float(boxes)
        table = geometries.reshape(len(geometries), *[1] * (boxes.ndim - 2), len(Geometry._fields))
        corner, extent, size, flip = (table[..., [y + 1, y, y + 1, y]] for y in (0, 2, 4, 6))
        flipped = arrays.beside(flip[..., ::-1] > 0, boxes)  # Unlike the others, that pair has x first.
        start, scale, end = (arrays.beside(part, boxes, boxes.dtype) for part in (corner, size / extent, size))
        moved = xp.minimum(xp.maximum((boxes - start) * scale, xp.zeros_like(end)), end)
        return xp.where(flipped, end - xp.roll(moved, 2, axis=-1), moved)

    def _mask_of_one(self, value: Any, geometry: Geometry, size: Size) -> Any:
        # A palette image's values are its classes, and must not become colours.
        mask = np.asarray(value) if nests.is_pillow(value) else arrays.as_array(value, self.name)
        return self._masks(mask[None, ...], [geometry], size)[0, ...]

    def _masks_of_batch(self, value: Any, geometries: Sequence[Geometry], sizes: list[Size]) -> Any:
        self._check_count("masks", value, geometries)
        if arrays.is_loose(value) or len(set(sizes)) > 1:
            return arrays.gathered(list(map(self._mask_of_one, value, geometries, sizes)))
        return self._masks(arrays.as_array(value, self.name), geometries, sizes[0])

    def _masks(self, masks: Any, geometries: Sequence[Geometry], size: Size) -> Any:
        xp, shape = arrays.namespace(masks), tuple(masks.shape[1:])
        if shape[:2] == size:
            return resampled(masks, geometries, "nearest", False)
        if shape[1:] == size:
            moved = resampled(xp.permute_dims(masks, (0, 2, 3, 1)), geometries, "nearest", False)
            return arrays.contiguous(xp.permute_dims(moved, (0, 3, 1, 2)))
        raise DataError(
            f"{self.name} was given a mask of shape {shape} for an image whose height and width are {size}. A mask "
            "must be (height, width), (height, width, channels) or (count, height, width)."
        )

    def _check_count(self, argument: str, value: Any, geometries: Sequence[Geometry]) -> None:
        count = len(value) if isinstance(value, list) or arrays.is_loose(value) or arrays.axes(value) else 0
        if count != len(geometries):
            raise DataError(
                f"{self.name} was given {len(geometries)} images, but {argument} for {count}. In a batch, the first "
                f"axis of {argument} must be the sample."
            )


def _keys(argument: str, given: Keys) -> tuple[Key, ...]:
    keys = [] if given is None else given if isinstance(given, list) else [given]
    return tuple(fields.checked_key(argument, key) for key in keys)


def _apart(samples: list[Any], like: Any) -> Any:
    return samples if isinstance(like, list) else np.fromiter(samples, object, len(samples))
