"""Fetches rows of an array that lies in a remote object as it would in memory."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stoker import _native
from stoker.runtime import memory
from stoker.runtime.ragged import Array
from stoker.storage.files import Files
from stoker.storage.remote import loop
from stoker.storage.remote.fetching import gather

if TYPE_CHECKING:
    from stoker.formats.arrays.mapped import Flat


def fetch_rows(files: Files, number: int, flat: Flat, rows: Array, pool: _native.Pool) -> Array:
    out = memory.empty(pool, (len(rows), *flat.shape[1:]), flat.dtype)
    if not out.nbytes:
        return out
    size, places = flat.row_bytes, rows
    if flat.order == "F":  # Each value of a row lies apart.
        columns = np.arange(math.prod(flat.shape[1:])).reshape(flat.shape[1:], order="F").ravel()
        size, places = flat.dtype.itemsize, (rows[:, None] + columns * flat.shape[0]).ravel()
    url = files.url(number)
    assert url
    found = gather(
        files.fetcher, {0: url}, np.zeros_like(places), flat.offset + places * size, np.full_like(places, size)
    )
    if errors := found.errors():
        raise next(iter(errors.values()))
    blocks = loop.raising(found.blocks)
    firsts = np.cumsum([0, *map(len, blocks)])
    data = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    out.reshape(-1).view(np.uint8).reshape(-1, size)[:] = sliding_window_view(data, size)[
        firsts[found.block_of] + found.starts
    ]
    return out
