"""What every transform promises to `map`, to fusion and to device placement."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from stoker.errors import PipelineError, whole_number
from stoker.operators.arguments import seed_key
from stoker.operators.element import OwnStep
from stoker.plan.node import Node
from stoker.plan.step import Overrides, Step
from stoker.runtime.ragged import Array
from stoker.transforms import arrays, fields
from stoker.transforms.fields import Key, Path


class Transform(OwnStep):
    """A pure function of an element and of `draws` uniform floats in [0, 1) for each of its samples.

    The draws are always a float64 NumPy array, made on the host by `TransformStep`. `sample` and `batch` take whole
    elements (nests), never change them, and give the same values: row `i` of `batch(stacked, draws)` is
    `sample(element_i, draws[i])`. They answer in the namespace, and on the device, of the arrays that they are given.
    """

    draws: int = 0
    host_only: ClassVar[str | None] = None  # why it cannot run on a device
    whole_batches: ClassVar[bool] = False  # it combines the samples of a batch, and so has no `sample`

    def __init__(self, key: Key | None = None, seed: int = 0) -> None:
        self.key = None if key is None else fields.checked_key("key", key)
        self.seed = whole_number("seed", seed, None)

    @property
    def name(self) -> str:
        return type(self).__name__

    def path(self, element: Any) -> Path:
        """Where in the element its field is, for `fields.get` and `fields.put`."""
        return fields.locate(element, self.key, fields.IMAGE, self.name)

    def sample(self, element: Any, draws: Array) -> Any:
        """One sample, with draws of shape `(self.draws,)`."""
        raise NotImplementedError

    def batch(self, element: Any, draws: Array) -> Any:
        """A batch of `n` samples in any Array API namespace, with draws of shape `(n, self.draws)`."""
        raise NotImplementedError

    def count(self, element: Any, after_batch: bool = False) -> int | None:
        """How many samples the element holds, or None if it is a single one.

        `after_batch` settles what three axes mean: a batch of grey images, or one image with many channels.
        """
        return arrays.count_images(fields.get(element, self.path(element)), after_batch)

    def step(self, parent: Node, given: Overrides) -> Step:
        from stoker.transforms.step import TransformStep

        return TransformStep.after(parent, self, given)

    def __call__(self, element: Any, rng: np.random.Generator | None = None) -> Any:
        """Transforms a sample or a batch. With no `rng`, it draws from NumPy's global generator."""
        if rng is not None and not isinstance(rng, np.random.Generator):
            raise PipelineError(
                f"{self.name} takes one element and perhaps a NumPy generator, but the second argument is a "
                f"{type(rng).__name__}. Pass several fields as one tuple or dict."
            )
        if self.draws and arrays.is_traced(fields.get(element, self.path(element))):
            raise PipelineError(
                f"{self.name} draws on the host, so under jax.jit every call would get the same draws. Pass it to "
                "map, and put to_device() after it."
            )
        count = self.count(element)
        shape = (self.draws,) if count is None else (count, self.draws)
        if self.draws and rng is None:
            rng = np.random.default_rng([seed_key(self.seed, 0) % 2**64, *np.random.randint(2**31, size=3).tolist()])
        draws = np.empty(shape) if rng is None else rng.random(shape)
        return self.sample(element, draws) if count is None else self.batch(element, draws)

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if value not in (None, ()))
        return f"{self.name}({', '.join(settings)})"


class OnImages(Transform):
    """Changes the images and nothing else. It is written once, for a batch."""

    def images(self, images: Any, draws: Array) -> Any:
        """`images` has the shape `(n, height, width, channels)`, or `(n, height, width)` if they are grey."""
        raise NotImplementedError

    def sample(self, element: Any, draws: Array) -> Any:
        path = self.path(element)
        return fields.put(element, path, self._one(fields.get(element, path), draws))

    def batch(self, element: Any, draws: Array) -> Any:
        path = self.path(element)
        images = fields.get(element, path)
        if arrays.is_loose(images):
            return fields.put(element, path, arrays.gathered(list(map(self._one, images, draws))))
        return fields.put(element, path, self.images(arrays.as_images(images, self.name), draws))

    def _one(self, image: Any, draws: Array) -> Any:
        return self.images(arrays.as_image(image, self.name)[None, ...], draws[None])[0, ...]


def catalog() -> dict[str, type[Transform]]:
    """Every public transform by name. Its `host_only` says where it can run."""
    from stoker import transforms

    return {name: getattr(transforms, name) for name in transforms.__all__}
