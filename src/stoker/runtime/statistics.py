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


class Statistics:
    def __init__(self) -> None:
        self.meters: dict[object, Meter] = {}  # by plan node or step
        self.waited_seconds = 0.0  # by the consumer
        self.delivered = 0

    def meter(self, owner: object) -> Meter:
        return self.meters.get(owner) or self.meters.setdefault(owner, Meter())
