"""A process of one contender's own, so that its memory, CPU time and threads are nobody else's."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from benchmarks.contract import BenchmarkError

T = TypeVar("T")


class Process:
    def __init__(self, name: str, pool: ProcessPoolExecutor) -> None:
        self._name, self._pool = name, pool
        self.pid = self.call(os.getpid)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._pool.submit(function, *arguments).result()
        except ModuleNotFoundError as error:
            raise BenchmarkError(f"{self._name} needs {error.name}. `make bench` installs it.") from error
        except BrokenProcessPool as error:
            raise BenchmarkError(f"The process of {self._name} died.") from error


@contextlib.contextmanager
def process(name: str) -> Iterator[Process]:
    # Spawned, since a forked process would start with its parent's memory and imports.
    # Unlike the worker of a `multiprocessing.Pool`, this one is no daemon, and so may have children.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare) as pool:
        yield Process(name, pool)


def _prepare() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.dup2(2, 1)  # Standard output is for the table alone.
    # A spawned process inherits "spawn" as its default, where a user's script would have the platform's.
    multiprocessing.set_start_method(None, force=True)
