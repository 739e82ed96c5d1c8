"""The node of `from_source` for a source with random access: `len()`, `read(handle, positions)` and maybe `open()`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stoker.core import nests
from stoker.core.chunk import ORDINAL, Block, Chunk, Columns, Rows, rows_of
from stoker.core.frozen import frozen
from stoker.core.ragged import Array, RaggedArray
from stoker.operators.array_likes import with_own_objects
from stoker.operators.bulk_reads import BrokenSource, noted, read_in_bulk
from stoker.operators.calling import failure_for, is_open_already
from stoker.operators.in_memory import Table
from stoker.operators.per_thread import Closing, kept_for
from stoker.plan.capabilities import Changeable
from stoker.plan.node import Node, StoredKey
from stoker.runtime.collate import as_array
from stoker.runtime.context import Context
from stoker.runtime.usercode.turnstile import Turnstile

_PATIENCE_SECONDS, _POLL_SECONDS = 0.5, 0.01  # for another thread to finish closing a database

# By the process and the id of the user's own source.
_latest: weakref.WeakValueDictionary[tuple[int, int], _Handle] = weakref.WeakValueDictionary()
_opening: list[tuple[int, int]] = []


@frozen
class UserTable(Table, Changeable):
    source: Any
    turnstile: Turnstile

    stored_key = StoredKey("from_source", "count source")
    python = movable = True
    stops_early = False

    @staticmethod
    def of(source: Any) -> UserTable:
        return UserTable((), _length_of(source), source, Turnstile(source))

    def label(self) -> str:
        return f"from_source({type(self.source).__name__})"

    def signature(self, rows_pinned: bool) -> str | None:
        return f"from_source({self.count} elements)"

    @property
    def turnstiles(self) -> tuple[Turnstile, ...]:
        return (self.turnstile,)

    def pinned(self) -> Node:
        try:
            count = _length_of(self.source)
        except Exception as error:
            if not is_open_already(error):  # Else another pass is reading it.
                raise
            return self
        return self if count == self.count else dataclasses.replace(self, count=count)

    def gather(self, tags: Array, context: Context) -> Chunk:
        """Asks for positions in rising order and once each, as `WHERE id IN (...)` gives them and HDF5 needs."""
        positions, first, places = np.unique(tags[:, ORDINAL], return_index=True, return_inverse=True)
        name = type(self.source).__name__
        with lent_source(self.turnstile, context) as source:
            try:
                handle = _Handle(Closing(None), source) if context.refusal else self._handle(source, context)
            except Exception as error:  # No element is at fault, so it ends the pass.
                failure = dataclasses.replace(failure_for(error, f"{name}.open"), counts=False, fatal=True)
                return Chunk(Rows([None] * len(tags)), tags, dict.fromkeys(range(len(tags)), failure))
            with handle.turn:
                read = functools.partial(read_block, source, handle.opened.value)
                block, failures = read_in_bulk(read, positions.tolist(), f"{name}.read", context)
        chunk = Chunk(block, tags[first], failures).take(places)
        return Chunk(_unshared(chunk.block) if len(positions) < len(tags) else chunk.block, tags, chunk.failures)

    def _handle(self, source: Any, context: Context) -> _Handle:
        kept = kept_for(self.turnstile, context)
        if "handle" not in kept:
            kept["handle"] = Closing(_open_or_borrow(source, self.source))
        return kept["handle"].value  # type: ignore[no-any-return]


class _Handle:
    """The result of `open`. Threads that cannot open their own take turns at it, and the last of them closes it."""

    def __init__(self, opened: Closing, original: Any) -> None:
        self.opened, self.turn = opened, threading.RLock()
        self._original = original  # Held, so that its id is not reused.
        self._users, self._counting = 1, threading.RLock()  # A finaliser may close it.

    def borrow(self) -> bool:
        with self._counting:
            self._users += self._users > 0
            return self._users > 0

    def close(self) -> None:
        with self._counting:
            self._users -= 1
            if self._users:
                return
        self.opened.close()
        self.opened.value = None  # An LMDB transaction has no `close`, and keeps its database open.


def _open_or_borrow(source: Any, original: Any) -> _Handle:
    """Opens a handle with this thread's copy of a source, or borrows another's if a process can have only one."""
    key, due = (os.getpid(), id(original)), time.monotonic() + _PATIENCE_SECONDS
    while True:
        _opening.append(key)
        try:
            _latest[key] = handle = _Handle(open_handle(source), original)
            return handle
        except Exception as error:
            is_awaited = _opening.count(key) > 1 or time.monotonic() < due
            if is_open_already(error) and (other := _latest.get(key)) and other.borrow():
                return other
            if not is_open_already(error) or not is_awaited:
                raise
        finally:
            _opening.remove(key)
        time.sleep(_POLL_SECONDS)


def _unshared(block: Block) -> Block:
    """Returns a block in which a row that comes twice has objects of its own, since a map may change them."""
    if not isinstance(block, Columns):
        return Rows(nests.snapshot(block.rows()))
    return Columns(block.schema, list(map(with_own_objects, block.leaves())))


def lent_source(turnstile: Turnstile, context: Context) -> contextlib.AbstractContextManager[Any]:
    """Gives the source for this thread to read from. One that has a lock is made for threads, which all share it."""
    from stoker.runtime.usercode.kinds import Kind, kind_of

    if any(kind_of(value) is Kind.LOCK for value in list(getattr(turnstile.subject, "__dict__", {}).values())):
        return contextlib.nullcontext(turnstile.subject)
    return turnstile.lent(context)


def open_handle(source: Any) -> Closing:
    """Calls the source's `open`. A handle that it keeps stays open, since it may give that out again."""
    handle = source.open() if callable(getattr(source, "open", None)) else None
    return Closing(handle, owned=hasattr(handle, "close") and not any(handle is value for value in _kept_by(source)))


def _kept_by(source: Any) -> Iterator[Any]:
    """Yields what `source.open` could find again: in an attribute, a variable, a dict or a functools.cache."""
    from stoker.runtime.usercode import kinds
    from stoker.runtime.usercode.reach import WIDEST, Reach

    yield from (source, *kinds.state_of(source).values())
    reach = Reach(source.open)
    yield from (kinds.namespace_of(owner).get(name) for owner, name, _ in reach.bindings)
    for value in reach.objects.values():
        if isinstance(value, dict) and len(value) <= WIDEST:
            yield from list(dict.values(value))
        elif kinds.is_record(value) or isinstance(value, threading.local):
            yield from kinds.state_of(value).values()
        elif kinds.kind_of(value) is kinds.Kind.MEMO:
            yield from gc.get_referents(value)


def _length_of(source: Any) -> int:
    with noted(f"{type(source).__name__}.__len__"):
        return len(source)


def read_block(source: Any, handle: Any, positions: list[int]) -> Block:
    """Returns what `source.read` gives, checked, and copied where the source still holds it."""
    from stoker.runtime.usercode.rows import Owner

    method, count = f"{type(source).__name__}.read", len(positions)
    asked = f"element {positions[0]}" if count == 1 else f"{count} elements from {positions[0]} to {positions[-1]}"
    layout, columns = _columns_of(source.read(handle, positions))
    owner = Owner(None, thorough=True)
    for holder in (*(column for column in columns if isinstance(column, list)), columns):
        owner.own(holder)
    for path, column in zip(layout.paths() or [""], columns or [[]], strict=True):
        where = f" in column {path}" if path else ""
        if not isinstance(column, list | np.ndarray | RaggedArray) or not getattr(column, "ndim", 1):
            raise BrokenSource(
                f"{method} returned a {type(column).__name__}{where} for {asked}. It must return a list of rows, or "
                "a dict of lists or arrays."
            )
        if len(column) != count:
            raise BrokenSource(
                f"{method} returned {len(column)} rows{where} for {asked}. It must return one row for each position, "
                "in their order."
            )
    if not any(isinstance(column, list) for column in columns):
        return Columns.of(layout, columns)
    # A list never becomes an array, whose dtype and shape would depend on which rows are read together.
    rows = [column if isinstance(column, list) else rows_of(column) for column in columns]
    return Rows(layout.build_each(rows, count))


def _columns_of(result: Any) -> tuple[nests.Layout, list[Any]]:
    """Flattens a result into columns. Only mappings are nests here, and a list of rows counts as one column."""
    if not isinstance(result, Mapping):
        return nests.Layout(), [_column(result)]
    parts = {key: _columns_of(value) for key, value in result.items()}
    layout = nests.Layout(nests.Branch(dict, tuple(parts)), tuple(part[0] for part in parts.values()))
    return layout, [column for part in parts.values() for column in part[1]]


def _column(values: Any) -> Any:
    if isinstance(values, Iterator):  # It may fill one buffer again for each row.
        return list(map(nests.snapshot, values))
    if isinstance(values, list | tuple | range | np.ma.MaskedArray):
        return list(values)
    if hasattr(values, "to_pylist"):  # Arrow's, whose nulls NumPy would turn into NaN
        return values.to_pylist()
    if isinstance(values, RaggedArray) or not (hasattr(values, "__array__") and hasattr(values, "dtype")):
        return values
    if hasattr(values.dtype, "na_value") and values.dtype.kind in "iub":  # pandas' integers would become floats too.
        return values.to_numpy(object, na_value=None).tolist()
    array = np.asarray(as_array(values) if nests.is_tensor(values) else values)
    return array.astype(object) if array.dtype.kind in "SUT" else array
