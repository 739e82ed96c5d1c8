"""`stoker demo`: writes sample records, then reads them back shuffled and batched."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from stoker.cli.text import counted
from stoker.dataset import Dataset
from stoker.errors import DataError
from stoker.formats.tfrecord.features import Raw
from stoker.runtime.ragged import Array
from stoker.sources.tfrecord import read_tfrecord, write_tfrecord

_WIDTH = 377
_BATCH_SIZE = 1024
_EPOCHS = 10
_FEATURES = {"feats": Raw("float64", (_WIDTH,))}


def demo(records: Annotated[int, typer.Option(min=1, help="How many to write. Each takes 3 kB.")] = 50_000) -> None:
    """Write sample records to a temporary folder, and read them shuffled and batched."""
    print(f"{counted(records, 'record')} of {_WIDTH} float64 values, read with:\n")
    print(f'stoker.read_tfrecord(paths, {{"feats": stoker.{_FEATURES["feats"]!r}}}).shuffle().batch({_BATCH_SIZE})\n')
    bars = Progress("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with tempfile.TemporaryDirectory(prefix="stoker-demo-") as folder, bars:
        paths = write_tfrecord(_elements(records, bars), os.path.join(folder, "demo"), num_shards=4, features=_FEATURES)
        batches = read_tfrecord(paths, _FEATURES, index=os.path.join(folder, "index")).shuffle().batch(_BATCH_SIZE)
        _check(batches, records, bars)
        rate = _rate(batches, records, bars)
    print("\nEvery record came once, with the values that were written.")
    print(f"Read {_EPOCHS} epochs at {rate:,.0f} records/s ({rate * _WIDTH * 8 / 1e6:,.0f} MB/s), checksums verified.")


def _rows(numbers: Array) -> Array:
    """A row starts with its record's number, so it can be checked wherever the shuffle puts it."""
    rows: Array = numbers[:, None] + np.arange(_WIDTH) / _WIDTH
    return rows


def _elements(records: int, bars: Progress) -> Iterator[dict[str, Any]]:
    task = bars.add_task("Writing", total=records)
    for start in range(0, records, _BATCH_SIZE):
        rows = _rows(np.arange(start, min(start + _BATCH_SIZE, records)))
        yield from ({"feats": row} for row in rows)
        bars.advance(task, len(rows))


def _check(batches: Dataset, records: int, bars: Progress) -> None:
    task = bars.add_task("Checking", total=records)
    seen, intact = [np.empty(0)], True
    with batches.loader() as loader:
        for batch in loader:
            seen.append(batch["feats"][:, 0].copy())
            intact &= np.array_equal(batch["feats"], _rows(seen[-1]))
            bars.advance(task, len(seen[-1]))
    if not intact or not np.array_equal(np.sort(np.concatenate(seen)), np.arange(records)):
        raise DataError("The records that were read differ from those written. Please report this as a bug in Stoker.")


def _rate(batches: Dataset, records: int, bars: Progress) -> float:
    task = bars.add_task("Reading", total=_EPOCHS * records)
    start = time.perf_counter()
    with batches.loader() as loader:
        for _ in range(_EPOCHS):
            for batch in loader:
                bars.advance(task, len(batch["feats"]))
    return _EPOCHS * records / (time.perf_counter() - start)
