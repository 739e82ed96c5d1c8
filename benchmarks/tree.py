"""The CPU time and the memory of a process together with all of its descendants."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import psutil

_SEARCH_SECONDS = 0.05  # Finding descendants reads all of /proc, which is too slow to do for each sample.


def members(pid: int) -> list[int]:
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def cpu_seconds() -> float:
    """Of this process and its descendants, alive or ended."""
    own, root = time.process_time(), psutil.Process()
    while True:
        # One that ends meanwhile hands its time to a parent that was already read, so all are read again.
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants = root.children(recursive=True)
            times = [member.cpu_times() for member in (root, *descendants)]
            ended = sum(one.children_user + one.children_system for one in times)
            return own + ended + sum(one.user + one.system for one in times[1:])


def _bytes(pid: int, file: str, field: str) -> int:
    try:
        found = Path(f"/proc/{pid}/{file}").read_text().partition(f"\n{field}:")[2]
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return int(found.split(maxsplit=1)[0]) * 1024 if found else 0  # A zombie has no such field.


def resident_bytes(pid: int) -> int:
    """Cheap to read. In a sum over processes, a page that they share counts once for each."""
    return _bytes(pid, "status", "VmRSS")


def proportional_bytes(pid: int) -> int:
    """Slow to read. A shared page is divided among its users, so a forked worker is not charged its parent's size."""
    return _bytes(pid, "smaps_rollup", "Pss")


def high_water_bytes(pid: int) -> int:
    """VmHWM, since `ru_maxrss` starts from the parent's size."""
    return _bytes(pid, "status", "VmHWM")


class PeakMemory:
    """Samples the sum of `size` over another process's tree, for as long as a `with` block lasts."""

    def __init__(self, pid: int, size: Callable[[int], int], every_seconds: float) -> None:
        self.bytes = 0
        self._pid, self._size, self._every_seconds = pid, size, every_seconds
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()

    def _sample(self) -> None:
        searched = -math.inf
        with contextlib.suppress(psutil.NoSuchProcess):  # Whoever waits for the process reports its death.
            while True:
                if time.monotonic() - searched > _SEARCH_SECONDS:
                    pids, searched = members(self._pid), time.monotonic()
                self.bytes = max(self.bytes, sum(map(self._size, pids)))
                if self._stop.wait(self._every_seconds):
                    return
