"""What the ranks of torch.distributed do together. For one process, each call is trivial."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from stoker.errors import DataError, StokerError, WorkerError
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
            self._any_failed(True)
            cause = self._first_failure(error)
            if isinstance(error, WorkerError):  # as when this rank's input stopped only because another's did
                raise cause from error
            raise
        if self._any_failed(False):
            raise self._first_failure(None)
        return result

    def _any_failed(self, failed: bool) -> bool:
        """A rank can fail while the others are in the vote of `distribute(even=)`, and collectives must match.

        So this has that vote's shape, whose last count is of failures. It ends their vote, and goes round again until
        they have come here too, which only this call's -1 in the first count can show.
        """
        while True:
            counts = np.array([-1, 0, failed], np.int32)
            self.sum(counts)
            if counts[0] == -self.size:
                return bool(counts[2])

    def _first_failure(self, error: Exception | None) -> StokerError:
        text = f"Rank {self.rank} failed with {type(error).__name__}: {error}"
        report = isinstance(error, WorkerError), self.rank, isinstance(error, DataError), text
        *_, in_data, text = min(filter(None, self.gather(None if error is None else report)))
        return (DataError if in_data else WorkerError)(text)

    def decide(self, work: Callable[[], T]) -> T:
        """What `work` gives on the first rank, which alone runs it."""
        results: list[Any] = self.gather(self.attempt(lambda: None if self.rank else work()))
        first: T = results[0]
        return first
