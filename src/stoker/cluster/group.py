"""What the ranks of torch.distributed do together. For one process, each call is trivial."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from stoker.errors import DataError, WorkerError
from stoker.runtime.ragged import Array

T = TypeVar("T")


class Group:
    """Every rank must make the same calls in the same order."""

    def __init__(self, wanted: bool) -> None:
        self._torch: Any = sys.modules.get("torch")
        self._dist: Any = sys.modules.get("torch.distributed") if wanted else None
        self.rank, self.size = self._place()

    def _place(self) -> tuple[int, int]:
        joined = self._dist and self._dist.is_available() and self._dist.is_initialized()
        return (self._dist.get_rank(), self._dist.get_world_size()) if joined else (0, 1)

    def sum(self, array: Array) -> None:
        """In place."""
        if self.size > 1:
            on_host = any(name in str(self._dist.get_backend()) for name in ("gloo", "mpi"))
            here = self._torch.from_numpy(array)
            there = here if on_host else here.to(self._torch.accelerator.current_accelerator())
            self._dist.all_reduce(there)
            here.copy_(there)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            self._dist.all_gather_object(values, value)
        return values

    def attempt(self, work: Callable[[], T]) -> T:
        """If `work` fails on any rank, this fails on all, so that none is left waiting."""
        if self.size == 1:
            return work()
        try:
            result = work()
        except Exception as error:
            self.sum(np.ones(1))
            self.gather((isinstance(error, DataError), f"{type(error).__name__}: {error}"))
            raise
        failures = np.zeros(1)
        self.sum(failures)
        if failures[0]:
            reports: list[Any] = self.gather(None)
            rank = next(rank for rank, report in enumerate(reports) if report)
            in_data, message = reports[rank]
            raise (DataError if in_data else WorkerError)(f"Rank {rank} failed with {message}")
        return result

    def decide(self, work: Callable[[], T]) -> T:
        """What `work` gives on the first rank, which alone runs it."""
        results: list[Any] = self.gather(self.attempt(lambda: None if self.rank else work()))
        first: T = results[0]
        return first
