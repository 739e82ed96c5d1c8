"""The ledger that grants a loader's memory, and its pool of recycled buffers."""

from __future__ import annotations

import math
import re
import threading
from typing import Any

import numpy as np

from stoker import _native
from stoker.errors import BudgetError, PipelineError
from stoker.runtime.lifetime import Lifetime
from stoker.runtime.ragged import Array

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)
_CHUNK_BYTES = 4 << 20
_POOL_BYTES = 256 << 20
_POOLED_FROM = 64 << 10


def parse_size(size: int | float | str) -> int:
    """Reads 2_000_000, "2MB" (powers of 1000) or "2MiB" (powers of 1024)."""
    found = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if found:
        size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index((found[2] or " ").lower())
    if not isinstance(size, int | float | np.integer) or not 1 <= size < math.inf:
        raise PipelineError(f'memory must be a number of bytes or a size such as "2GB", but is {size!r}.')
    return int(size)


def format_size(size: float) -> str:
    power = min(int(math.log10(max(size, 1))) // 3, 4)
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


class Ledger:
    """Nothing ever waits on the ledger. A refused stage goes on with less in flight, so none can deadlock."""

    def __init__(self, budget: int, *, strict: bool) -> None:
        self.budget = budget
        self.strict = strict  # the user set the budget, so what cannot shrink must fit in it
        self.chunk_bytes = max(min(_CHUNK_BYTES, budget // 32), 1)
        self.pool = _native.Pool(min(_POOL_BYTES, budget // 4))
        self.peak = 0
        self._accounts: set[Account] = set()
        self._lock = threading.Lock()

    def account(self, lifetime: Lifetime) -> Account:
        """Opens an account, whose whole charge is released when `lifetime` stops."""
        account = Account(self)
        self._accounts.add(account)
        lifetime.on_stop(lambda: self._accounts.discard(account))
        return account

    def charged(self) -> int:
        return sum([account.held for account in list(self._accounts)])


class Account:
    def __init__(self, ledger: Ledger) -> None:
        self.held = 0
        self._needed = 0
        self._ledger = ledger

    def grant(self, size: int) -> bool:
        """Charges `size` if it fits."""
        ledger = self._ledger
        with ledger._lock:
            if ledger.charged() + size > ledger.budget:
                return False
            self._add(size)
            return True

    def adjust(self, change: int) -> None:
        """Records memory that is in use already, or is free again."""
        with self._ledger._lock:
            self._add(change)

    def require(self, size: int, what: str, fix: str) -> None:
        """Sets the charge for something that cannot do with less."""
        ledger = self._ledger
        others = sum(account._needed for account in list(ledger._accounts) if account is not self)
        if ledger.strict and others + size > ledger.budget:
            beside = f", beside {format_size(others)} for other buffers" if others else ""
            raise BudgetError(
                f"{what} needs {format_size(size)}{beside}, but the memory budget is "
                f"{format_size(ledger.budget)}. Raise memory=, or {fix}."
            )
        self._needed = size
        self.adjust(size - self.held)

    def _add(self, change: int) -> None:
        self.held += change
        if change > 0:
            ledger = self._ledger
            charged = ledger.charged()
            ledger.peak = max(ledger.peak, charged)
            if charged + ledger.pool.idle_bytes() > ledger.budget:
                ledger.pool.trim()


def empty(pool: _native.Pool, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array whose memory goes back to the pool when its last view is gone."""
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_FROM or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pool.take(size))
