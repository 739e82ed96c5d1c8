"""A range and a one-line Python function: all that is measured is the loader's own cost for each element."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.contract import Contender, Job, Variant
from benchmarks.throughput import Throughput


def _odd(number: int) -> int:
    return 2 * number + 1


def _collate(values: list[int]) -> Any:
    return np.fromiter(values, np.int64, len(values))


def _stoker(job: Job) -> list[Variant]:
    import stoker

    return [Variant("no settings", lambda: stoker.range(job.rows).map(_odd).batch(job.batch_size))]


def _dataloader(job: Job) -> list[Variant]:
    from torch.utils.data import DataLoader, Dataset, IterableDataset

    class Indexed(Dataset[int]):
        def __len__(self) -> int:
            return job.rows

        def __getitem__(self, index: int) -> int:
            return _odd(index)

    class Streamed(IterableDataset[int]):
        def __iter__(self) -> Iterator[int]:
            return map(_odd, range(job.rows))

    def build(dataset: type[Dataset[int]], collate: Any) -> Iterable[Any]:
        loader = DataLoader(dataset(), job.batch_size, collate_fn=collate)
        return loader if collate else (batch.numpy() for batch in loader)

    return [
        Variant(f"no workers, {style} dataset, {how} collate", functools.partial(build, dataset, collate))
        for style, dataset in (("map-style", Indexed), ("iterable", Streamed))
        for how, collate in (("default", None), ("np.array", np.array), ("np.fromiter", _collate))
    ]


def _grain(job: Job) -> list[Variant]:
    import grain

    def build(threads: int, collate: Any) -> Iterable[Any]:
        batches = grain.MapDataset.range(job.rows).map(_odd).batch(job.batch_size, batch_fn=collate)
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=8 * threads))

    return [
        Variant(f"{threads} threads, {how} collate", functools.partial(build, threads, collate))
        for threads in (0, 2)
        for how, collate in (("default", None), ("np.fromiter", _collate))
    ]


def _loop(job: Job) -> list[Variant]:
    def build() -> Iterator[Any]:
        for start in range(0, job.rows, job.batch_size):
            yield _collate([_odd(number) for number in range(start, min(start + job.batch_size, job.rows))])

    return [Variant("a list for each batch", build)]


TINY = Throughput(
    "tiny",
    rows=1_024_000,
    batch_size=256,
    contenders=(
        Contender("Stoker", _stoker, "subject"),
        Contender("DataLoader", _dataloader),
        Contender("Grain", _grain),
        Contender("plain loop", _loop, "limit"),
    ),
    must=1,
    goal=2,
)
