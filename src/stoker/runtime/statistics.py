"""What each operator has cost so far. It is measured once a chunk, and always on."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any, TypeVar

from stoker.runtime.chunk import Chunk

Result = TypeVar("Result", Chunk, Chunk | None)


class _Nested(threading.local):
    """The time that this thread has spent in meters inside the current one."""

    seconds = 0.0
    cpu_seconds = 0.0


_nested = _Nested()


@dataclasses.dataclass
class Meter:
    """One operator's own cost, without that of the operators which it pulls from."""

    chunks: int = 0
    rows: int = 0
    failures: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock, repr=False)

    def measure(self, call: Callable[..., Result], *arguments: Any) -> Result:
        nested = _nested
        inner, inner_cpu = nested.seconds, nested.cpu_seconds
        start, start_cpu = perf_counter(), thread_time()
        chunk = call(*arguments)
        seconds, cpu_seconds = perf_counter() - start, thread_time() - start_cpu
        with self._lock:
            self.seconds += seconds - (nested.seconds - inner)
            self.cpu_seconds += cpu_seconds - (nested.cpu_seconds - inner_cpu)
            if chunk is not None:
                self.chunks += 1
                self.rows += len(chunk.tags)
                self.failures += len(chunk.failures)
        nested.seconds, nested.cpu_seconds = inner + seconds, inner_cpu + cpu_seconds
        return chunk

    def totals(self) -> tuple[int, int, int, float, float]:
        return self.chunks, self.rows, self.failures, self.seconds, self.cpu_seconds

    def add(self, chunks: int, rows: int, failures: int, seconds: float, cpu_seconds: float) -> None:
        """What a worker has measured."""
        with self._lock:
            self.chunks += chunks
            self.rows += rows
            self.failures += failures
            self.seconds += seconds
            self.cpu_seconds += cpu_seconds


class Consumer:
    """The time for which the user's loop has waited for elements."""

    def __init__(self) -> None:
        self.delivered = 0
        self._waited: tuple[float, float | None] = (0.0, None)  # in all, and since when. Other threads read it.

    def begin_wait(self) -> None:
        self._waited = (self._waited[0], perf_counter())

    def end_wait(self) -> None:
        self._waited = (self.waited_seconds(), None)

    def waited_seconds(self) -> float:
        total, since = self._waited
        return total if since is None else total + perf_counter() - since


class Statistics:
    def __init__(self) -> None:
        self.meters: dict[object, Meter] = {}  # by plan node or step
        self.remarks: dict[object, str] = {}  # what `explain` should say about one

    def meter(self, owner: object) -> Meter:
        return self.meters.get(owner) or self.meters.setdefault(owner, Meter())
