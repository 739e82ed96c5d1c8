"""What each operator has cost so far. It is measured once a chunk, and always on."""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any, NamedTuple, TypeAlias, TypeVar

from stoker._native import core_wait_seconds, gil_wait_seconds
from stoker.runtime.chunk import Chunk

Result = TypeVar("Result", Chunk, Chunk | None)
# The file, the line and the function of each call, from the outermost.
Stack: TypeAlias = tuple[tuple[str, int, str], ...]
# A start, an end, a thread and a number of rows.
Span: TypeAlias = tuple[float, float, str, int]

MOST_SPANS = 512
_MOST_STACKS = 2000
_MOST_INNER_METERS = 64
_WEIGHED_EVERY = 16  # chunks
# An operator whose chunks have all taken less than this, for that many, is taken to spend its time computing.
_BRIEF_SECONDS, _CAREFUL_CHUNKS = 0.00025, 16
STALL_SECONDS = 0.001  # After this long off the CPU, it is worth asking the system whether it had no core to give.


class Activity:
    """What one thread is doing."""

    __slots__ = ("__weakref__", "core_seconds", "cpu_seconds", "gil_seconds", "meter", "name", "seconds")

    def __init__(self, name: str) -> None:
        self.name = name
        self.meter: Meter | None = None  # the innermost that is running
        self.seconds = self.cpu_seconds = self.gil_seconds = 0.0  # that its meters have claimed
        self.core_seconds = core_wait_seconds()

    def waited_for_core(self, most: float) -> float:
        """Since it was last asked."""
        before, self.core_seconds = self.core_seconds, core_wait_seconds()
        return max(min(self.core_seconds - before, most), 0.0)


activities: weakref.WeakValueDictionary[int, Activity] = weakref.WeakValueDictionary()  # by thread


class _Local(threading.local):
    def __init__(self) -> None:
        self.activity = activities[threading.get_ident()] = Activity(f"thread {threading.get_native_id()}")


_local = _Local()


def waited_for_storage(seconds: float, size: int, requests: int = 0) -> None:
    """Counts towards the meter that is running on this thread, if any. Call it on the thread that waited."""
    if meter := _local.activity.meter:
        meter.storage_seconds += seconds
        meter.storage_bytes += size
        meter.requests += requests


def waited_for_input(seconds: float) -> None:
    """Keeps a wait for another stage out of the meters that are running on this thread."""
    _local.activity.seconds += seconds


class Totals(NamedTuple):
    chunks: int = 0
    rows: int = 0
    failures: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    gil_seconds: float = 0.0  # waiting to get it back after a native call
    core_seconds: float = 0.0  # ready to run, with no core free
    storage_seconds: float = 0.0
    storage_bytes: int = 0
    requests: int = 0
    weighed_rows: int = 0  # Only some chunks are weighed.
    weighed_bytes: int = 0
    remote_seconds: float = 0.0  # the part of `seconds` that was spent in workers
    remote_cpu_seconds: float = 0.0

    def since(self, earlier: Totals) -> Totals:
        return Totals._make(now - then for now, then in zip(self, earlier, strict=True))


class Meter:
    """One operator's own cost, without that of the operators which it pulls from. See `Totals` for its fields."""

    def __init__(self) -> None:
        self.chunks = self.rows = self.failures = self.storage_bytes = self.requests = 0
        self.weighed_rows = self.weighed_bytes = 0
        self.seconds = self.cpu_seconds = self.gil_seconds = self.core_seconds = self.storage_seconds = 0.0
        self.remote_seconds = self.remote_cpu_seconds = 0.0
        self.spans: deque[Span] = deque(maxlen=MOST_SPANS)
        self.stacks: dict[Stack, int] = {}
        self._careful_until = _CAREFUL_CHUNKS
        self._lock = threading.Lock()

    def measure(self, call: Callable[..., Result], *arguments: Any) -> Result:
        activity = _local.activity
        outer, activity.meter = activity.meter, self
        # Reading the CPU clock is a system call, which would show on an operator that takes only microseconds.
        brief = self.chunks % _WEIGHED_EVERY and self.chunks > self._careful_until
        # Each clock is read net of what meters have claimed, which leaves out those that run inside this one.
        start = perf_counter() - activity.seconds
        if not brief:
            start_cpu, start_gil = thread_time() - activity.cpu_seconds, gil_wait_seconds() - activity.gil_seconds
        try:
            chunk = call(*arguments)
        finally:
            activity.meter = outer
        if not brief:
            cpu_seconds = thread_time() - activity.cpu_seconds - start_cpu
        ended = perf_counter()
        seconds = ended - activity.seconds - start
        if not brief:
            self._look_closer(activity, chunk, seconds - cpu_seconds, gil_wait_seconds() - start_gil)
        if seconds > _BRIEF_SECONDS:
            self._careful_until = self.chunks + _CAREFUL_CHUNKS
        if brief:
            cpu_seconds = min(seconds, _BRIEF_SECONDS)
        activity.seconds += seconds
        activity.cpu_seconds += cpu_seconds
        # The GIL changes hands only at calls and loops, so these sums need no lock.
        self.seconds += seconds
        self.cpu_seconds += cpu_seconds
        if chunk is not None:
            rows, failures = len(chunk.tags), len(chunk.failures)
            self.chunks += 1
            self.rows += rows
            self.failures += failures
            self.spans.append((ended - seconds, ended, activity.name, rows))
        return chunk

    def _look_closer(self, activity: Activity, chunk: Chunk | None, stalled: float, gil_seconds: float) -> None:
        gil_seconds -= activity.gil_seconds
        activity.gil_seconds += gil_seconds
        self.gil_seconds += gil_seconds
        if stalled > STALL_SECONDS:
            core_seconds = activity.waited_for_core(stalled - gil_seconds)
            self.core_seconds += core_seconds
        if not (self.chunks % _WEIGHED_EVERY and self.weighed_rows) and chunk:
            rows, size = len(chunk), chunk.block.nbytes()
            self.weighed_rows += rows
            self.weighed_bytes += size

    def sampled(self, stack: Stack, count: int = 1) -> None:
        with self._lock:
            if len(self.stacks) >= _MOST_STACKS:
                self.stacks = dict(Counter(self.stacks).most_common(_MOST_STACKS // 2))
            self.stacks[stack] = self.stacks.get(stack, 0) + count

    def read(self) -> Totals:
        """It takes no lock, so that a signal handler may ask for a report."""
        return Totals._make([getattr(self, name) for name in Totals._fields])

    def totals(self) -> tuple[Any, ...]:
        """What a worker sends, for `add`. Its times count back from now, since another machine has another clock."""
        now, name = perf_counter(), f"process {os.getpid()}"
        spans = [(start - now, end - now, name, rows) for start, end, _, rows in self.spans]
        return tuple(self.read()), spans, dict(self.stacks)

    def add(self, counts: tuple[Any, ...], spans: list[Span], stacks: dict[Stack, int]) -> None:
        now, totals = perf_counter(), Totals._make(counts)
        totals = totals._replace(remote_seconds=totals.seconds, remote_cpu_seconds=totals.cpu_seconds)
        with self._lock:
            for name, value in zip(Totals._fields, totals, strict=True):
                setattr(self, name, getattr(self, name) + value)
            self.spans.extend([(now + start, now + end, name, rows) for start, end, name, rows in spans])
        for stack, count in stacks.items():
            self.sampled(stack, count)


class Consumer:
    """The time for which the user's loop has waited for elements."""

    def __init__(self) -> None:
        self.delivered = 0
        self.waits: deque[tuple[float, float]] = deque(maxlen=MOST_SPANS)  # the latest, each with its start and end
        self._waited: tuple[float, float | None] = (0.0, None)  # in all, and since when. Other threads read it.

    def begin_wait(self) -> None:
        self._waited = (self._waited[0], perf_counter())

    def end_wait(self) -> float:
        """Returns the time."""
        (total, since), now = self._waited, perf_counter()
        if since is not None:
            self._waited = (total + now - since, None)
            self.waits.append((since, now))
        return now

    @property
    def is_waiting(self) -> bool:
        return self._waited[1] is not None

    def waited_seconds(self) -> float:
        total, since = self._waited
        return total if since is None else total + perf_counter() - since


class Statistics:
    def __init__(self, outer: Statistics | None = None) -> None:
        """`outer`: those of the pipeline within one of whose elements this one runs."""
        self.meters: dict[object, Meter] = {}  # by plan node or step
        self.remarks: dict[object, str] = {}  # what `explain` should say about one
        # All inner pipelines share a meter for each kind of operator. It is kept with the first such operator.
        self.inner: dict[tuple[type, str], tuple[object, Meter]] = outer.inner if outer else {}
        self._is_inner = outer is not None

    def meter(self, owner: object) -> Meter:
        return self.meters.get(owner) or self.meters.setdefault(owner, self._new_meter(owner))

    def _new_meter(self, owner: Any) -> Meter:
        if not self._is_inner or not hasattr(owner, "label"):
            return Meter()
        # The arguments of a source, such as its file, differ from one element to the next.
        key = type(owner), owner.label() if hasattr(owner, "function") else re.sub(r"\(.*?\)", "(...)", owner.label())
        if key not in self.inner and len(self.inner) >= _MOST_INNER_METERS:
            return Meter()
        return self.inner.setdefault(key, (owner, Meter()))[1]
