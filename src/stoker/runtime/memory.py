"""The ledger that grants a loader's memory, and its pool of recycled buffers."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import math
import re
import sys
import threading
from collections import deque
from time import perf_counter
from typing import Any

import numpy as np

from stoker import _native
from stoker.core.ragged import Array
from stoker.errors import BudgetError, PipelineError
from stoker.runtime.lifetime import Lifetime

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)
_FEW_INPUTS = 8
_POOLED_FROM = 64 << 10
_SWEPT_FROM = 8 << 20
_TIDY_SECONDS, _TIDY_SHARE = 30, 0.002  # at most so often, and for at most this share of the time
# Of what the fixed charges leave, queues may have this share, and with the pool's idle buffers that. The rest is for
# what no account sees: a task's input beside its output, the chunk being handed out, and the allocator's slack.
_GRANTED_SHARE, _POOLED_SHARE = 0.6, 0.75


class Share(enum.Enum):
    """The part of the budget by which each kind of buffer is sized, and the most bytes that are of use to it.

    The parts add up to more than 1, since no pipeline has them all. What is really held is charged to an account.
    """

    CHUNK = 1 / 32, 4 << 20, 4
    LARGEST_CHUNK = 1 / 32, 32 << 20, 4  # where each hand-over is slow
    TEXT = 1 / 32, 4 << 20  # read from files, and not yet cut into rows
    POOL = 1 / 4, 256 << 20  # idle buffers
    FETCHED = 1 / 4, 256 << 20  # bytes of remote files, ahead of their parser
    DECODED = 1 / 8, 64 << 20  # one read of Parquet. pyarrow waits for its slowest column, so few large ones are faster
    KEPT = 1 / 4, math.inf  # decompressed chunks of arrays, here and in workers
    INDEXING = 1 / 8, math.inf
    PINNED = 1 / 8, math.inf  # for each thread that copies to a device
    COPIES = 1 / 4, math.inf  # of one function of the user's, on all threads
    COPIED_ARRAYS = 1 / 256, 16 << 20  # in one such copy
    WORKERS = 2 / 3, math.inf  # The rest is for queues.

    def __init__(self, part: float, most_bytes: float, inputs: int = 1) -> None:
        """`inputs`: so many that are read side by side each have all of it. More divide theirs."""
        self.part, self.most_bytes, self.inputs = part, most_bytes, inputs

    def of(self, budget: float) -> int:
        return max(int(min(self.part * budget, self.most_bytes)), 1)


def parse_size(size: int | float | str, name: str = "memory") -> int:
    """Reads 2_000_000, "2MB" (powers of 1000) or "2MiB" (powers of 1024)."""
    found = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if found:
        size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index((found[2] or " ").lower())
    if not isinstance(size, int | float | np.integer) or not 1 <= size < math.inf:
        raise PipelineError(f'{name} must be a number of bytes or a size such as "2GB", but is {size!r}.')
    return int(size)


def format_size(size: float) -> str:
    power = min(int(math.log10(max(size, 1))) // 3, 4)
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


@dataclasses.dataclass(slots=True)
class _Charge:
    held: int = 0
    fixed: int = 0  # the part of `held` that is no queue
    needed: int = 0  # the part that cannot be done without
    is_open: bool = True


class _Totals:
    """The sum of the open accounts. Whoever reads or changes it holds the lock."""

    def __init__(self) -> None:
        self.sum, self.peak, self.lock = _Charge(), 0, threading.Lock()
        self.closed: deque[_Charge] = deque()  # A finaliser may close an account, so that must not wait for the lock.

    def settled(self) -> _Charge:
        while self.closed:
            charge = self.closed.pop()
            self.add(charge, -charge.held, -charge.fixed, -charge.needed)
            charge.is_open = False
        return self.sum

    def add(self, charge: _Charge, held: int, fixed: int = 0, needed: int = 0) -> None:
        for changed in (charge, self.sum) if charge.is_open else (charge,):
            changed.held += held
            changed.fixed += fixed
            changed.needed += needed


class Ledger:
    """Nothing ever waits on the ledger. A refused stage goes on with less in flight, so none can deadlock.

    Each of several inputs that are read side by side gets a view of it, from `divided`. The views are equal, as they
    have one budget and one set of accounts, but each has only its `fraction` of the shares.
    """

    def __init__(self, budget: int, *, strict: bool) -> None:
        self.budget = budget
        self.strict = strict  # the user set the budget, so what cannot shrink must fit in it
        self.fraction = 1.0
        self.pool = _native.Pool(self.share(Share.POOL))
        self.sweeper = Sweeper()
        self._totals = _Totals()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ledger) and other._totals is self._totals

    def __hash__(self) -> int:
        return hash(self._totals)

    def divided(self, fraction: float) -> Ledger:
        view = copy.copy(self)
        view.fraction *= fraction
        return view

    @property
    def is_one_of_many(self) -> bool:
        """Whether its input is too small a part of the pipeline to have threads and descriptors of its own."""
        return self.fraction * _FEW_INPUTS < 1

    def share(self, share: Share) -> int:
        """Returns this input's bytes of a share. However large the budget, many inputs take what a few would."""
        most = share.most_bytes * min(self.fraction * _FEW_INPUTS, 1)
        return max(int(min(share.part * self.budget * min(self.fraction * share.inputs, 1), most)), 1)

    @property
    def chunk_bytes(self) -> int:
        return self.share(Share.CHUNK)

    @property
    def peak(self) -> int:
        return self._totals.peak

    def account(self, lifetime: Lifetime | None) -> Account:
        """Opens an account, whose whole charge is released when `lifetime` stops. With None it stays open."""
        account = Account(self)
        if lifetime:
            lifetime.on_stop(functools.partial(self._totals.closed.append, account._charge))
        return account

    def charged(self) -> int:
        with self._totals.lock:
            return self._totals.settled().held

    def _level(self, share: float) -> float:
        fixed = self._totals.sum.fixed
        return fixed + share * (self.budget - fixed)

    def check_fits(self, size: int, what: str, fix: str) -> None:
        """Raises `BudgetError` if a passing value that cannot shrink, such as a batch, exceeds the user's budget."""
        if self.strict and size > self.budget:
            raise BudgetError(self._shortfall(size, 0, what, fix))

    def _shortfall(self, size: int, others: int, what: str, fix: str) -> str:
        beside = f", beside {format_size(others)} for other buffers" if others else ""
        budget = format_size(self.budget)
        return f"{what} needs {format_size(size)}{beside}, but the memory budget is {budget}. Raise memory=, or {fix}."


class Account:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._totals, self._charge = ledger, ledger._totals, _Charge()

    @property
    def held(self) -> int:
        return self._charge.held

    def grant(self, size: int) -> bool:
        """Charges `size` if it fits."""
        with self._totals.lock:
            if self._totals.settled().held + size > self._ledger._level(_GRANTED_SHARE):
                return False
            self._add(size)
            return True

    def adjust(self, change: int) -> None:
        """Records memory that is in use already, or is free again."""
        with self._totals.lock:
            self._add(change)

    def hold(self, size: int) -> None:
        """Sets the charge for something that stays."""
        with self._totals.lock:
            self._add(size - self._charge.held, size - self._charge.fixed)

    def require(self, size: int, what: str, fix: str) -> None:
        """Sets the charge for something that cannot do with less."""
        ledger, charge = self._ledger, self._charge
        with self._totals.lock:
            others = self._totals.settled().needed - charge.needed
            if ledger.strict and others + size > ledger.budget:
                raise BudgetError(ledger._shortfall(size, others, what, fix))
            self._add(size - charge.held, size - charge.fixed, size - charge.needed)

    def needed_by_others(self) -> int:
        with self._totals.lock:
            return self._totals.settled().needed - self._charge.needed

    def _add(self, held: int, fixed: int = 0, needed: int = 0) -> None:
        ledger, totals = self._ledger, self._totals
        totals.add(self._charge, held, fixed, needed)
        if held > 0:
            charged = totals.settled().held
            totals.peak = max(totals.peak, charged)
            if charged + ledger.pool.idle_bytes() > ledger._level(_POOLED_SHARE):
                ledger.pool.trim()


class Sweeper:
    """Trims the heap while many Python objects flow between threads. glibc keeps what they free in the arena of the
    thread that made each, so the process would grow by all that is held, once for each thread."""

    def __init__(self) -> None:
        self._passed = math.inf  # bytes, since the last sweep
        self._due = 0.0

    def passed(self, size: float, held: int) -> None:
        self._passed += size
        if held >= _SWEPT_FROM and self._passed >= max(held / 4, _SWEPT_FROM) and (start := perf_counter()) > self._due:
            _native.trim_heap()
            self._passed, self._due = 0, start + 20 * (perf_counter() - start)


_tidy_due = perf_counter() + _TIDY_SECONDS


def tidy_heap_when_due() -> None:
    """Hands free memory back now and then. Threads come and go, and allocators keep the most that each has held."""
    global _tidy_due
    if (start := perf_counter()) > _tidy_due:
        _tidy_due = start + _TIDY_SECONDS
        _native.trim_heap()
        if arrow_pool := getattr(sys.modules.get("pyarrow"), "default_memory_pool", None):  # It has a heap of its own.
            arrow_pool().release_unused()
        _tidy_due = max(_tidy_due, start + (perf_counter() - start) / _TIDY_SHARE)


def empty(pool: _native.Pool, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array whose memory goes back to the pool when its last view is gone."""
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_FROM or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pool.take(size))
