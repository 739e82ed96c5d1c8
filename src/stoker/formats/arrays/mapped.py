"""Copies rows out of an array that lies in a file as it would in memory."""

from __future__ import annotations

import math
import mmap
from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.errors import StorageError
from stoker.formats.arrays.source import ArrayFiles
from stoker.runtime import memory
from stoker.runtime.ragged import Array
from stoker.runtime.run import Context


class Flat(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def copy_rows(files: ArrayFiles, number: int, flat: Flat, rows: Array, context: Context) -> Array:
    """As they are stored."""
    if files.url(number):
        from stoker.formats.arrays.fetching import fetch_rows

        return fetch_rows(files.during(context), number, flat, rows, context.pool)
    # Checked each time, since touching a page that a file has lost would kill the process.
    path, kept = files.local(number), files.kept
    array = kept.mapped((number, flat), lambda: _map(path, flat)) if kept else _map(path, flat)
    if flat.order == "F" or not flat.row_bytes:
        return np.ascontiguousarray(array[rows])
    out = memory.empty(context.pool, (len(rows), *flat.shape[1:]), flat.dtype)
    # As bytes, since take() would first copy the whole of an array that is not aligned.
    array.take(rows, axis=0, out=out.reshape(len(rows), -1).view(np.uint8), mode="clip")
    return out


def _map(path: str, flat: Flat) -> Array:
    try:
        with open(path, "rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise StorageError(f"{path}: cannot be mapped: {error.strerror}. Check it, or copy it to a disk.") from error
    if flat.order == "F" or not flat.row_bytes:
        return np.ndarray(flat.shape, flat.dtype, pages, flat.offset, order=flat.order)
    return np.ndarray((flat.shape[0], flat.row_bytes), np.uint8, pages, flat.offset)


def usable(array: Array) -> Array:
    """Strings become objects, as in any batch, and numbers take the machine's byte order, as frameworks need."""
    if array.dtype.kind in "SU":
        return array.astype(object)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
