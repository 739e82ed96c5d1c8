"""What the tasks of one pass keep for one another: memory maps, and chunks that were costly to decompress."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable

from stoker.runtime import nests
from stoker.runtime.lifetime import Lifetime
from stoker.runtime.memory import Ledger
from stoker.runtime.ragged import Array

_MOST_BYTES = 256 << 20
_MOST_MAPS = 128  # Each holds a descriptor.


class Kept:
    """The least recently used go first. It never changes which rows come, only how soon."""

    def __init__(self, ledger: Ledger, lifetime: Lifetime) -> None:
        self.room = min(ledger.budget // 4, _MOST_BYTES)
        self._account = ledger.account(lifetime)
        self._maps: dict[Hashable, Array] = {}
        self._slabs: dict[Hashable, tuple[Array, int, int]] = {}  # with their bytes, and the rows not yet asked for
        self._lock = threading.Lock()

    def mapped(self, key: Hashable, make: Callable[[], Array]) -> Array:
        with self._lock:
            array = self._maps.pop(key, None)
            array = self._maps[key] = make() if array is None else array
            if len(self._maps) > _MOST_MAPS:
                del self._maps[next(iter(self._maps))]
            return array

    def slab(self, key: Hashable, wanted: int, read: Callable[[], Array]) -> Array:
        """Rows that are decompressed together. They are let go once as many have been `wanted` as there are."""
        with self._lock:  # h5py reads one at a time anyway, and so no two tasks decompress the same.
            if key in self._slabs:
                array, size, left = self._slabs.pop(key)
                self._account.adjust(-size)
            else:
                array = read()
                size, left = nests.size_of(array) + 512, len(array)
            if left > wanted:
                self._slabs[key] = array, size, left - wanted
                self._account.adjust(size)
            while self._account.held > self.room:
                self._account.adjust(-self._slabs.pop(next(iter(self._slabs)))[1])
            return array
