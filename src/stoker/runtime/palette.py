"""An array of palette indexes that remembers its colours, since only what comes later knows if it is a mask."""

from __future__ import annotations

from typing import Any

import numpy as np

from stoker.runtime.ragged import Array


class Indexes(np.ndarray[Any, Any]):
    """Slices and copies keep the colours. What is computed from it is a plain array."""

    colours: Array | None  # (256, 3)

    def __array_finalize__(self, source: Any) -> None:
        self.colours = getattr(source, "colours", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return np.asarray(array) if array.ndim else array[()]

    def __reduce__(self) -> tuple[Any, ...]:
        return with_colours, (np.asarray(self), self.colours)


def with_colours(indexes: Array, colours: Array | None) -> Indexes:
    marked = indexes.view(Indexes)
    marked.colours = colours
    return marked


def coloured(array: Array) -> Array:
    """The colours of a palette image. Any other array stays as it is."""
    if isinstance(array, Indexes) and array.colours is not None and array.dtype == np.uint8 and array.ndim == 2:
        array = array.colours[np.asarray(array)]
    return array
