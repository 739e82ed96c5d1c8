"""Reads several splits at once, each always on the same thread, and hands their rows out in order.

A stage's threads take whichever task is next, but a generator must stay where it was opened: with its connection, or
with the worker process that holds it. So a pass has a few reader threads, which all its streams share.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

from stoker import executors
from stoker.core.chunk import Chunk, Rows, State, new_tags
from stoker.formats.splits import MOST_LANES, Route
from stoker.formats.user_stream.reading import RowsWanted, SplitRows
from stoker.plan.node import Scope
from stoker.plan.stage import Stage, runner_of
from stoker.runtime.cursor import Cursor
from stoker.runtime.lifetime import Lifetime, NoThread, Signal
from stoker.runtime.memory import Share
from stoker.runtime.seats import Seat, ThreadPool
from stoker.runtime.stalls import LOOK_SECONDS, Stalls
from stoker.runtime.statistics import waited_for_input

StageOf = Callable[[int], Stage]  # gives the stage for the reader thread with this number

_SPLITS_AHEAD = 8
_ROWS_AHEAD = 1 << 16  # of one split
_FIRST_ROWS, _MOST_ROWS, _GROWTH = 8, 1 << 13, 8
_SECONDS = 0.03
# A cluster may run a split's next task anywhere, where it opens the split again. So its tasks are few and large.
_FIRST_CLUSTER_ROWS = 1 << 12

_numbers = itertools.count()
_open_cursors: set[int] = set()  # of all passes, since two over one source may share a worker


class _ReaderThread:
    """A reader thread, and the cursors that have a seat on it."""

    def __init__(self, number: int, lifetime: Lifetime) -> None:
        self.number, self.cursors, self.pool = number, set[int](), ThreadPool(1)
        Seat(self.pool, lifetime, "splits")  # It keeps the thread between splits, with its copy of each source.


class _ReaderThreads:
    """The reader threads of one pass. Each is started when the others are all in use."""

    def __init__(self, scope: Scope) -> None:
        settings = scope.resources.settings
        self._most = settings.workers or (scope.resources.cores if settings.executor in executors.POOLS else MOST_LANES)
        self._root, self._threads, self._lock = scope.lifetime.root, list[_ReaderThread](), threading.Lock()

    def has_room(self) -> bool:
        return len(self._threads) < self._most or not all(thread.cursors for thread in self._threads)

    def assign(self, cursor: int) -> _ReaderThread | None:
        """Returns the thread for a new cursor, or None if the system gives no thread at all."""
        with self._lock:
            if len(self._threads) < self._most and all(thread.cursors for thread in self._threads):
                with contextlib.suppress(NoThread):
                    self._threads.append(_ReaderThread(len(self._threads), self._root))
            if thread := min(self._threads, key=lambda thread: len(thread.cursors), default=None):
                thread.cursors.add(cursor)
            return thread


class RouteAhead(Iterator[Cursor]):
    """A cursor for each split of a route. With each, it begins later ones on any threads that are free."""

    def __init__(self, names: Sequence[Any], stage_of: StageOf, route: Route, scope: Scope) -> None:
        kept, ledger = scope.lifetime.kept, scope.resources.ledger
        self.names, self.stage_of, self.scope = names, stage_of, scope
        self.threads = None if scope.inline else kept.setdefault(_ReaderThreads, _ReaderThreads(scope))
        # The bytes that a split may hold. Where they come one after another, later ones only gain by going far ahead.
        self.room = ledger.share(Share.LARGEST_CHUNK if route.lanes == 1 else Share.CHUNK)
        self._stops = deque(route.stops)
        self._most = 1 if ledger.is_one_of_many else max(_SPLITS_AHEAD // route.lanes, 2)
        self._begun: deque[_SplitAhead] = deque()

    def __next__(self) -> Cursor:
        if self._begun:
            self._begun.popleft().lifetime.stop()
        while self._stops and (
            not self._begun or (len(self._begun) < self._most and self.threads and self.threads.has_room())
        ):
            self._begun.append(_SplitAhead(self, *self._stops.popleft()))
        if not self._begun:
            raise StopIteration
        return self._begun[0]


class _SplitAhead(Cursor):
    """A cursor over one split, whose rows a reader thread fetches ahead. With none, it reads when it is asked."""

    def __init__(self, route: RouteAhead, split: int, state: State | None) -> None:
        self._scope = scope = route.scope.child()
        self.lifetime, self._split, self._name, self._room = scope.lifetime, split, route.names[split], route.room
        self._number = next(_numbers)
        _open_cursors.add(self._number)
        self._thread = route.threads.assign(self._number) if route.threads else None
        self._seat = Seat(self._thread.pool, self.lifetime, "splits") if self._thread else None
        stage = route.stage_of(self._thread.number if self._thread else 0)
        self._runner = runner_of(stage, scope.resources, inline=scope.inline)
        self._on_cluster = scope.resources.settings.executor in executors.CLUSTERS and not scope.inline
        # These belong to whoever reads the source.
        self._row: int = state["row"] if state else 0
        self._first: int | None = state["first"] if state else None
        self._rows = _FIRST_CLUSTER_ROWS if self._on_cluster else _FIRST_ROWS
        # These are shared, under the lock.
        self._lock, self._arrived = threading.Lock(), Signal()
        self._ready: deque[Chunk | BaseException | None] = deque()
        self._held_rows, self._busy, self._finished = 0, False, False
        self._account = scope.resources.ledger.account(self.lifetime)
        self._given = 0  # rows of the first chunk that is ready
        self.lifetime.on_stop(self._release)
        self._ask()

    def _release(self) -> None:
        _open_cursors.discard(self._number)
        if self._thread:
            self._thread.cursors.discard(self._number)
        self._arrived.notify()

    def _ask(self) -> None:
        with self._lock:
            if self._seat is None or self._busy or self._finished or self.lifetime.stopped:
                return
            account = self._account
            if not self._ready or (account.held < self._room and self._held_rows < _ROWS_AHEAD and account.grant(0)):
                self._busy = True
                self._seat.submit(self._fetch)

    def _fetch(self, most: int | None = None) -> None:
        results: list[Chunk | BaseException | None]
        try:
            results = self._read(most or self._scope.resources.settings.chunk_rows or self._rows)
        except BaseException as error:
            results = [error]
        with self._lock:
            if isinstance(chunk := results[0], Chunk):
                self._account.adjust(chunk.nbytes())
                self._held_rows += len(chunk)
            self._ready += results
            self._busy, self._finished = False, not isinstance(results[-1], Chunk)
        if self._finished:
            self._release()
        self._ask()
        self._arrived.notify()

    def _read(self, most: int) -> list[Chunk | BaseException | None]:
        """Returns the next rows, followed by the error or the None that ends the split, if one does."""
        ledger, context = self._scope.resources.ledger, self._scope.context()
        share, seconds = (Share.LARGEST_CHUNK, math.inf) if self._on_cluster else (Share.CHUNK, _SECONDS)
        limits = most, ledger.share(share), seconds
        wanted = RowsWanted(self._number, frozenset(_open_cursors.copy()), self._name, self._first, *limits)
        tags = new_tags(1, self._split, self._row, self._scope.pass_seed)
        ((result, size),) = self._runner.run(Chunk(Rows([wanted], 0), tags), context)
        block, count = result.block, len(result) - len(result.failures)
        assert isinstance(block, SplitRows)
        self._row, self._first = self._row + count, (first := block.first)
        self._rows = _GROWTH * most if self._on_cluster else min(_GROWTH * most, _MOST_ROWS)
        chunk = Chunk(Rows(block.items[:count], size), result.tags[:count])
        chunk.state_at = lambda seq: {"row": seq, "first": first if seq else None}
        # A generator cannot go on after it raises, so its error ends the pass even under ignore_errors.
        errors = [failure.noted() for failure in result.failures.values()]
        ending: Sequence[BaseException | None] = [None] if block.ended and not errors else errors
        return [chunk, *ending] if count else [*ending]

    def _next(self, most: int) -> Chunk | None:
        while not self._ready:
            self.lifetime.check()
            if self._seat is None:
                self._fetch(most)
                continue
            start = perf_counter()
            if not self._arrived.wait(LOOK_SECONDS):
                Stalls.of(self.lifetime).check()
            waited_for_input(perf_counter() - start)
        if isinstance(chunk := self._ready[0], BaseException):
            raise chunk
        if chunk is None:
            return None
        # Only what is asked for, since `Cursor` would copy all the rest each time.
        rows = chunk.take(slice(self._given, self._given + most))
        self._given += len(rows)
        if self._given == len(chunk):
            with self._lock:
                self._ready.popleft()
                self._account.adjust(-chunk.nbytes())
                self._given, self._held_rows = 0, self._held_rows - len(chunk)
            self._ask()
        return rows
