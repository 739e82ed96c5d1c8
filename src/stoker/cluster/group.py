"""What the ranks of torch.distributed do together. For one process, each call is trivial."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from stoker.errors import DataError, StokerError, WorkerError
from stoker.machine import ranks, votes
from stoker.runtime.ragged import Array

T = TypeVar("T")


class Group:
    """Every rank must make the same calls in the same order."""

    def __init__(self, wanted: bool) -> None:
        group = ranks.torch_group() if wanted else None
        self.rank, self.size = (group.rank, group.world_size) if group else (0, 1)

    def sum(self, array: Array) -> None:
        """In place."""
        if self.size > 1:
            votes.add_up(array)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            sys.modules["torch.distributed"].all_gather_object(values, value)
        return values

    def attempt(self, work: Callable[[], T]) -> T:
        """If `work` fails on any rank, this fails on all, so that none is left waiting."""
        if self.size == 1:
            return work()
        try:
            result = work()
        except Exception as error:
            votes.any_failed(True, self.size)
            cause = self._first_failure(error)
            if isinstance(error, WorkerError):  # as when this rank's input stopped only because another's did
                raise cause from error
            raise
        if votes.any_failed(False, self.size):
            raise self._first_failure(None)
        return result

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
