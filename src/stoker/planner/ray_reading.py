"""Runs the cursors of a stream's splits as Ray tasks, a stretch at a time, so that no file is read on this host.

What a task has read stays in the object store. Only its tags, failures and `state_at` come back, which is all that
ordering, mixing and saved state need.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import numpy as np

from stoker.core.chunk import TAG_FIELDS, Chunk, Failure, Rows, State, StateAt
from stoker.core.frozen import frozen
from stoker.errors import WorkerError
from stoker.executors.ray import held, worker
from stoker.executors.ray.remote import Begun, OnRay
from stoker.formats.file_stream import FileStream, open_route
from stoker.formats.splits import MOST_LANES, Route
from stoker.plan.node import Scope
from stoker.runtime import statistics
from stoker.runtime.context import Context
from stoker.runtime.cursor import Cursor
from stoker.runtime.lifetime import Lifetime
from stoker.runtime.resources import Resources, Settings
from stoker.runtime.worker_memory import Unfit

# Stretches grow, so that the first batch comes soon. A split that cannot seek is read at once, if it can be.
_FIRST_BYTES, _MOST_BYTES, _WHOLE_BYTES = 1 << 20, 32 << 20, 1 << 30
_FIRST_REMOTE_BYTES = 16 << 20  # The block in which a stretch ends is fetched again for the next.
_MOST_ROWS, _WHOLE_ROWS, _STEP_ROWS = 1 << 16, 1 << 22, 1 << 12


class _Request(NamedTuple):
    split: int
    state: State | None
    strided: bool
    pass_seed: int
    careful: bool
    verifies: bool
    size: int


class _Stretch(NamedTuple):
    size: int
    state_at: StateAt | None
    more: bool  # rows may follow
    failure: Failure | None  # what the cursor raised after these rows
    cost: statistics.Totals


def _message(content: object) -> Chunk:
    return Chunk(Rows([content], 0), np.empty((0, TAG_FIELDS), np.int64))


@frozen
class _Reading:
    """The task that reads one stretch of a split, on the cluster."""

    source: FileStream
    memory: int | None
    budget: int

    def __call__(self, message: Chunk, context: Context) -> Iterator[Chunk]:
        split, state, strided, pass_seed, careful, verifies, most_bytes = message.block.rows()[0]
        resources = Resources(Settings(workers=1, memory=self.memory), 1, self.budget)
        scope = Scope(resources, Lifetime(context.lifetime), pass_seed, careful=careful, verifies=verifies)
        chunks, rows, size, more, failure = list[Chunk](), 0, 0, False, None
        meter = statistics.Meter()
        try:
            cursor = next(open_route(self.source, Route([(split, state)], 1, strided, most_bytes), scope))
            while not more and (chunk := meter.measure(cursor.read, _STEP_ROWS)):
                chunks.append(chunk)
                rows, size = rows + len(chunk), size + chunk.nbytes()
                more = size >= most_bytes or rows >= (_MOST_ROWS if self.source.seeks else _WHOLE_ROWS)
        except Exception as error:
            failure = Failure(error)
        finally:
            scope.lifetime.stop()
            resources.close()
        if not chunks:
            yield _message(_Stretch(0, None, False, failure, meter.read()))
            return
        whole = Chunk.join(chunks)
        worker.left.append((whole.block, rows))
        yield Chunk(Rows([_Stretch(size, whole.state_at, more, failure, meter.read())], 0), whole.tags, whole.failures)


class RayReader:
    """Opens the splits of one source as cursors whose reading runs on Ray."""

    def __init__(self, source: FileStream, scope: Scope) -> None:
        self._source, self._scope = source, scope
        # One job for each pass, however often a repeat opens the stream.
        remotes: dict[FileStream, OnRay] = scope.lifetime.kept.setdefault(RayReader, {})
        if source not in remotes:
            task = _Reading(source, scope.resources.settings.memory, scope.resources.ledger.budget)
            remotes[source] = OnRay(task, (), source.label(), scope.lifetime)
        self._remote = remotes[source]

    def _first(self, split: int, state: State | None, strided: bool) -> _Request:
        source = self._source
        size = _WHOLE_BYTES if not source.seeks else _FIRST_REMOTE_BYTES if source.files.remote else _FIRST_BYTES
        return _Request(split, state, strided, self._scope.pass_seed, self._scope.careful, self._scope.verifies, size)

    def begin(self, request: _Request) -> Begun:
        return self._remote.begin(_message(request), self._scope.context())

    def open_route(self, route: Route) -> Iterator[Cursor]:
        """Returns a cursor for each split. With each, it begins as many later ones as the cluster can read at once."""
        begun: deque[tuple[_Request, Begun]] = deque()

        def open_stop(number: int) -> Cursor:
            width = min(self._remote.cluster.cpus(), self._scope.resources.settings.workers or MOST_LANES)
            for stop in route.stops[number + len(begun) : number + 1 + max(width // route.lanes, 1)]:
                request = self._first(*stop, route.strided)
                begun.append((request, self.begin(request)))
            return _Stretches(self, self._source, *begun.popleft())

        return map(open_stop, range(len(route.stops)))


def _count(waited: float, cost: statistics.Totals) -> None:
    """Tells the reader's meter what a task has read. A wait for its turn on the cluster is no fault of storage."""
    own = min(waited, cost.seconds)
    statistics.waited_for_input(waited - own)
    statistics.waited_for_storage(own * cost.storage_seconds / (cost.seconds or 1), cost.storage_bytes, cost.requests)


class _Stretches(Cursor):
    """A cursor over one split, whose next stretch is read while the rows of the present one are handed out."""

    def __init__(self, reader: RayReader, source: FileStream, request: _Request, begun: Begun) -> None:
        self._reader, self._source, self._request = reader, source, request
        self._begun: Begun | None = begun
        self._failure: Failure | None = None
        self._ready: Chunk | None = None
        self._given = 0

    def _next(self, most: int) -> Chunk | None:
        if self._ready is None or self._given >= len(self._ready):
            self._ready, self._given = self._collected(), 0
            if self._ready is None:
                return None
        # Only what is asked for, since `Cursor` would copy the places of all the rest each time.
        self._given += most
        return self._ready.take(slice(self._given - most, self._given))

    def _collected(self) -> Chunk | None:
        begun, self._begun = self._begun, None
        if begun:
            start = perf_counter()
            try:
                done, reference, node = begun.result()
            except Unfit as unfit:
                raise WorkerError(f'{self._source.label()} cannot run on Ray: {unfit}. Use "threads".') from None
            chunk = done.chunk
            size, state_at, more, self._failure, cost = chunk.block.rows()[0]
            _count(perf_counter() - start, cost)
            if self._failure:
                node.locate(self._failure.error)
            if more:
                size_next = max(min(4 * self._request.size, _MOST_BYTES), self._request.size)
                self._request = self._request._replace(state=state_at(chunk.seq(-1) + 1), size=size_next)
                self._begun = self._reader.begin(self._request)
            if chunk:
                return Chunk(held.Held.of(reference, len(chunk), size), chunk.tags, chunk.failures, state_at)
        if self._failure:
            raise self._failure.error
        return None
