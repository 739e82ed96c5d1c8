"""The functions of pipelines with a planted bottleneck. Workers import this, so it stays light."""

from __future__ import annotations

import functools
import sqlite3
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

ENDLESS = 10**9


def compute(seconds: float) -> None:
    """Python code that holds the GIL for this much CPU time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(200))


def decode(number: int) -> Any:
    compute(0.002)
    return np.full(256, number, np.float32)


def samples() -> Iterator[Any]:
    for number in range(ENDLESS):
        yield decode(number)


def augment(row: Any, rng: np.random.Generator) -> Any:
    return row + rng.random(dtype=np.float32)


def warp(number: int, rng: np.random.Generator) -> float:
    compute(0.002)
    return number + rng.random()


def standardise(values: Any) -> Any:
    return np.tanh((values - 0.5) / 0.3)


def is_wanted(row: Any) -> bool:
    """It takes a number, or what `decode` makes of it."""
    return int(np.ravel(row)[0]) % 4 == 0


def download(number: int) -> int:
    time.sleep(0.005)
    return number


def to_float16(batch: Any) -> Any:
    return batch.astype(np.float16)


def to_float32(batch: Any) -> Any:
    return batch.float() if hasattr(batch, "float") else batch.astype(np.float32)


def _connect() -> sqlite3.Connection:
    return sqlite3.connect(":memory:", check_same_thread=False)


class LookUp:
    """It holds a connection, so it cannot be pickled."""

    def __init__(self) -> None:
        self._connection = _connect()

    def __call__(self, number: int) -> Any:
        return decode(self._connection.execute("select ?", (number,)).fetchone()[0])


_connection = functools.cache(_connect)


def look_up(number: int) -> Any:
    return decode(_connection().execute("select ?", (number,)).fetchone()[0])
