"""Reads a cache, in order or by position. What it lacks, or has lost, is computed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from stoker.cache.classes import UnknownClass
from stoker.cache.contents import Contents
from stoker.cache.fetching import Absent, TooLarge, read_rows, verify
from stoker.cache.filling import fill
from stoker.cache.making import MOST_ROWS, Making, list_skips, warn_unwritable
from stoker.cache.memory import charge
from stoker.cache.store import RowStore
from stoker.cache.upstream import Upstream
from stoker.core.chunk import ENDLESS, ORDINAL, TAG_FIELDS, Chunk, Rows, gather_by, new_tags, position_state_at
from stoker.core.ragged import Array
from stoker.errors import DataError, StateError
from stoker.plan.node import Scope
from stoker.runtime.context import Context
from stoker.runtime.cursor import Cursor
from stoker.runtime.lifetime import Lifetime

_Scoped = Callable[[], contextlib.AbstractContextManager[Scope]]

_MOST_REPAIRS = 3


class InOrder(Cursor):
    """Streams a cache. It never waits: while another process has the turn to write, it computes rows for itself."""

    def __init__(self, contents: Contents, scope: Scope, position: int, fills: bool) -> None:
        self._contents, self._upstream = contents, contents.in_order
        self._outer, self._scope, self._position, self._fills = scope, scope.child(), position, fills
        self._making: Making | None = None
        self._replayed: tuple[int, Making] | None = None  # what goes on from the first gap
        self._length: int | None = None
        self._started = self._warned = False

    @property
    def _store(self) -> RowStore:
        """The present store. One in memory is replaced when a later pass finds it stale."""
        return self._contents.store

    def _start(self) -> None:
        store, self._started = self._store, True
        store.trouble = None
        store.refresh()
        charge(store, self._outer)
        list_skips(store, self._scope.resources)
        self._scope.lifetime.on_stop(store.settle)
        self._length = store.length
        if self._upstream.positional:
            self._scope.prepare(self._upstream.node)
            self._length = self._upstream.node.length()
        elif not self._position and self._length is None and self._upstream.replays:
            self._replay()

    def _replay(self) -> None:
        """Before any element of a partly filled cache is served, sees whether its generator would go on from them."""
        gap = self._store.coverage.first_gap(0)
        if not gap or not gap[0] or not self._writes():
            return
        making = Making(self._contents, self._upstream, self._scope, *gap, writes=self._writes)
        # If it would not, they have been discarded. Any other error comes again, in its place.
        with contextlib.suppress(Exception):
            if chunk := making.read(1):
                making.keep(chunk, 0)
            self._replayed = (gap[0], making)

    def _next(self, most: int) -> Chunk | None:
        self._scope.lifetime.check()
        if not self._started:
            self._start()
        try:
            chunk = self._made(self._making, most) if self._making else self._stored(most)
        finally:
            if self._scope.lifetime.stopped:  # A chunk may have been added after the pass was closed.
                self._store.settle()
        if chunk is None:
            self._scope.lifetime.stop()
        if self._store.trouble and not self._warned:
            self._warned = True
            warn_unwritable(self._store)
        return chunk

    def _stored(self, most: int) -> Chunk | None:
        store, first = self._store, self._position
        end = ENDLESS if self._length is None else self._length
        if self._replayed and first == (end := self._replayed[0]):
            self._making, self._replayed = self._replayed[1], None
            return _no_rows()
        if first >= end:
            return None
        room = self._scope.resources.ledger.chunk_bytes
        stop = store.coverage.fitting(first, min(first + min(most, MOST_ROWS), end), room)
        gap = store.coverage.first_gap(first, stop)
        if gap is None or gap[0] > first:
            tags = new_tags((gap[0] if gap else stop) - first, 0, first, self._scope.pass_seed)
            with contextlib.suppress(Absent):
                context = self._scope.context()
                scoped = functools.partial(_scope_of_task, self._contents, self._scope, context)
                chunk = _read(self._contents, tags, context, scoped, consecutive=True)
                chunk.state_at, self._position = position_state_at, first + len(chunk)
                return chunk
        elif (gap := store.coverage.first_gap(first, end)) and gap[0] == first:
            self._making = Making(self._contents, self._upstream, self._scope, *gap, writes=self._writes)
        return _no_rows()

    def _made(self, making: Making, most: int) -> Chunk | None:
        chunk = making.read(most)
        if chunk is None:
            self._making = None
            if making.position < self._position:
                raise StateError(
                    f"{self._position} elements of cache() have been delivered, but the pipeline before it now ends "
                    f"after {making.position}. It must give the same elements each time."
                )
            return None if making.at_end else _no_rows()
        self._position += len(chunk)
        if self._upstream.positional and self._position == self._length and self._writes():
            self._store.finish(self._position)
        if not chunk.failures and making.is_sound:
            # As later passes will have them, down to their types.
            pool = self._scope.resources.ledger.pool
            with contextlib.suppress(Absent, UnknownClass):
                chunk.block = read_rows(self._store, chunk.tags, pool, consecutive=True).block
        return chunk

    def _writes(self) -> bool:
        return self._fills and self._store.takes_turn()


def _no_rows() -> Chunk:
    return Chunk(Rows([]), np.empty((0, TAG_FIELDS), np.int64))


def enter(contents: Contents, scope: Scope) -> None:
    """Notes a pass that reads by position, so that its tasks can compute missing rows with its loader's settings."""
    scope.lifetime.kept.setdefault(Contents, weakref.WeakKeyDictionary())[contents] = scope


def gather(contents: Contents, tags: Array, context: Context) -> Chunk:
    """Reads by position. It leaves rows unfinished if they are far larger than those by which the chunk was sized."""
    count = len(tags)
    while True:
        room = context.room if count > context.row_multiple else 0
        try:
            chunk = _gathered(contents, tags[:count], context, room)
        except TooLarge as excess:
            count = max(excess.row - excess.row % context.row_multiple, context.row_multiple)
        else:
            chunk.unfinished = len(tags) - count
            return chunk


def _gathered(contents: Contents, tags: Array, context: Context, room: int) -> Chunk:
    store, upstream = contents.store, contents.by_position
    passing: Scope | None = context.lifetime.kept.get(Contents, {}).get(contents)
    scope_of_task = functools.partial(_scope_of_task, contents, passing, context)

    def fetch(is_stored: int, own: Array) -> Chunk:
        if is_stored:
            return _read(contents, own, context, scope_of_task, room=room)
        if not passing or not upstream.needs_workers(passing.resources.settings.executor):
            with store.guard.computing():
                return upstream.gather(own, context)
        made = Chunk.join([_computed(contents, upstream, row, scope_of_task) for row in own[:, ORDINAL].tolist()])
        return Chunk(made.block, own, made.failures)

    for _ in range(_MOST_REPAIRS):
        try:
            return fetch(True, tags)
        except Absent as absent:
            lost = absent.lost
        if upstream.positional and not lost:
            with contextlib.suppress(Absent):
                return gather_by(store.coverage.holds(tags[:, ORDINAL]).astype(np.int64), tags, fetch)
        if not (upstream.positional and store.trouble):
            with scope_of_task() as scope:
                verify(store, tags, context.pool)  # Else each damaged segment would take a round of its own.
                fill(contents, scope)
    if upstream.positional:
        return fetch(False, tags)
    raise DataError(
        f"{store.name}: elements are missing or damaged again after they were rebuilt. Check the disk, and that the "
        "pipeline before cache() gives the same number of elements each time.",
        store.name,
    )


def _read(
    contents: Contents, tags: Array, context: Context, scope: _Scoped, consecutive: bool = False, room: int = 0
) -> Chunk:
    """Reads stored rows. A class inside a function exists only once that has run, so a row that names one is made."""
    computed: dict[int, Chunk] = {}  # Held, or their classes might be collected.
    while True:
        try:
            return read_rows(contents.store, tags, context.pool, consecutive=consecutive, room=room)
        except UnknownClass as error:
            # The first row is the cheapest of a stream, and mostly has the same classes.
            position = error.position if computed else 0
            if position in computed:
                contents.store.discard(run.segment for run in contents.store.coverage.runs(position, position + 1))
                raise Absent(lost=True) from None
            computed[position] = _computed(contents, contents.in_order, position, scope)


def _computed(contents: Contents, upstream: Upstream, position: int, scope: _Scoped) -> Chunk:
    with scope() as own:
        return Making(contents, upstream, own, position, position + 1, writes=lambda: False).read(1) or _no_rows()


@contextlib.contextmanager
def _scope_of_task(contents: Contents, passing: Scope | None, context: Context) -> Iterator[Scope]:
    """A scope in which a task computes rows. `passing` is that of its pass, which a worker lacks."""
    lifetime = Lifetime(context.lifetime)
    scope = dataclasses.replace(passing, lifetime=lifetime) if passing else contents.new_scope(True)
    try:
        if not passing:
            lifetime.on_stop(scope.lifetime.stop)
        yield scope
    finally:
        lifetime.stop()
        if not passing:
            scope.lifetime.close()
