"""The one parallel primitive: pure tasks on chunks, a bounded number in flight, results in order."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import NamedTuple

from stoker.runtime.chunk import Chunk
from stoker.runtime.cursor import Cursor
from stoker.runtime.lifetime import Lifetime, Signal, Stopped
from stoker.runtime.memory import Ledger
from stoker.runtime.pace import Pace

Task = Callable[[Chunk], Chunk]


def _run(task: Task, chunk: Chunk, pace: Pace) -> tuple[Chunk, int]:
    """Returns the task's result and its size."""
    rows, size, trail = len(chunk), chunk.nbytes(), chunk.trail
    start, start_cpu = perf_counter(), thread_time()
    result = task(chunk)
    seconds, cpu_seconds = perf_counter() - start, thread_time() - start_cpu
    result.trail = trail
    result_size = result.nbytes()
    pace.observe(rows, max(size, result_size), seconds, cpu_seconds)
    return result, result_size


class Inline(Cursor):
    """Runs each task on the reader's thread, when its rows are asked for."""

    def __init__(self, feed: Cursor, task: Task, pace: Pace, lifetime: Lifetime) -> None:
        self._feed, self._task, self._pace, self._lifetime = feed, task, pace, lifetime

    def _next(self, most: int) -> Chunk | None:
        self._lifetime.check()
        chunk = self._feed.read(min(most, self._pace.rows))
        return None if chunk is None else _run(self._task, chunk, self._pace)[0]


class _Result(NamedTuple):
    value: Chunk | BaseException | None
    rows: int = 0
    size: int = 0


class Threaded(Cursor):
    """Runs tasks ahead of the reader, on threads of its own.

    The threads take turns to read the feed, so there is no dispatcher to hop through, and a feed that
    blocks holds up no result. Tasks are numbered as they are fed, and the reader takes them by number.
    """

    def __init__(
        self, feed: Cursor, task: Task, pace: Pace, lifetime: Lifetime, ledger: Ledger, name: str, ahead: int | None
    ) -> None:
        self._feed, self._task, self._pace, self._name = feed, task, pace, name
        self._ahead = ahead  # rows to keep in flight; with None, a few chunks for each thread
        self._lifetime = Lifetime(lifetime)
        self._account = ledger.account(self._lifetime)
        self._results: dict[int, _Result] = {}
        self._result_ready, self._room_made = Signal(), Signal()
        # These belong to the thread that holds the turn.
        self._turn = threading.Lock()
        self._fed = self._fed_rows = self._threads = 0
        self._drained = False
        # These belong to the reader.
        self._taken = self._taken_rows = 0
        self._started = False
        self._lifetime.on_stop(self._wake)

    def _wake(self) -> None:
        self._results.clear()
        self._result_ready.notify()
        self._room_made.notify()

    def _next(self, most: int) -> Chunk | None:
        if not self._started:
            self._started, self._threads = True, 1
            self._lifetime.spawn(self._name, self._work)
        while (result := self._results.pop(self._taken, None)) is None:
            self._lifetime.check()
            self._result_ready.wait()
        self._account.adjust(-result.size)
        self._taken_rows += result.rows
        self._taken += 1
        self._room_made.notify()
        if isinstance(result.value, Chunk):
            return result.value
        self._lifetime.stop()
        if result.value is None:
            return None
        raise result.value

    def _work(self) -> None:
        while self._work_once():
            pass

    def _work_once(self) -> bool:
        with self._turn:
            if self._drained or self._lifetime.stopped:
                return False
            if self._threads > self._pace.threads:
                self._threads -= 1
                return False
            number = self._fed
            try:
                rows, charge = self._wait_for_room()
                while self._threads < self._pace.threads:
                    self._threads += 1
                    self._lifetime.spawn(self._name, self._work)
                granule = min(self._pace.granule, rows)
                chunk = self._feed.read_groups(granule, rows // granule)
            except BaseException as error:
                self._drained = True
                self._publish(number, _Result(error))
                return False
            if chunk is None:
                self._drained = True
                self._publish(number, _Result(None))
                return False
            rows = len(chunk)
            self._fed += 1
            self._fed_rows += rows
        try:
            chunk, size = _run(self._task, chunk, self._pace)
        except BaseException as error:
            self._publish(number, _Result(error))
            return False
        self._account.adjust(size - charge)
        self._publish(number, _Result(chunk, rows, size))
        return True

    def _wait_for_room(self) -> tuple[int, int]:
        """Returns the rows that the next task may have, and the bytes charged for them."""
        pace = self._pace
        while True:
            if self._lifetime.stopped:
                raise Stopped
            rows, in_flight = pace.rows_after(self._fed_rows), self._fed - self._taken
            if self._ahead is not None:
                rows = min(rows, self._ahead - (self._fed_rows - self._taken_rows))
                has_room = rows > 0
            else:
                # The window opens as the reader comes back, so that a glance at one batch stays cheap.
                opened = self._taken + (pace.threads if pace.chosen else 1)
                has_room = in_flight < min(opened, pace.threads + max(pace.threads, 2))
                if self._taken < 2 and pace.granule > 1:
                    rows = min(rows, pace.granule)
            charge = rows * pace.row_bytes
            if not in_flight:  # The head of the line is always served.
                self._account.adjust(charge)
                return rows, charge
            if has_room and self._account.grant(charge):
                return rows, charge
            self._room_made.wait()

    def _publish(self, number: int, result: _Result) -> None:
        if not self._lifetime.stopped:
            self._results[number] = result
            if number == self._taken:
                self._result_ready.notify()
