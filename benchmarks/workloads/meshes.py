"""Meshes and their targets. Peers load them with the user's own function, which holds the GIL nearly all the time.

In `meshes-own` Stoker runs that function too. In `meshes` it reads the same files with `read_files`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

from benchmarks.contract import Contender, Job, Variant
from benchmarks.mesh_files import MeshFiles
from benchmarks.throughput import Throughput

T = TypeVar("T")

_WORKERS = (1, 2, 3)


class _Kept(Generic[T]):
    """Something with workers, made on first use and kept from epoch to epoch."""

    def __init__(self, make: Callable[[], T], end: Callable[[T], None] = lambda made: None) -> None:
        self._make, self._end = make, end
        self._made: T | None = None

    def get(self) -> T:
        if self._made is None:
            self._made = self._make()
        return self._made

    def close(self) -> None:
        made, self._made = self._made, None
        if made is not None:
            self._end(made)


def _samples(job: Job) -> Any:
    from benchmarks.user.meshes import Samples

    return Samples(job.paths[0], job.rows)


def _pool(workers: int, initializer: Callable[[], None] | None = None) -> _Kept[Executor]:
    # Spawned workers hold only the user's imports, which leaves the collector less to walk.
    make = functools.partial(ProcessPoolExecutor, workers, multiprocessing.get_context("spawn"), initializer)
    return _Kept(make, lambda pool: pool.shutdown())


def _stoker(job: Job) -> list[Variant]:
    import stoker

    load = _samples(job).load
    return [Variant("no settings", lambda: stoker.range(job.rows).map(load).batch(job.batch_size))]


def _read_files(job: Job) -> list[Variant]:
    import stoker

    def as_the_peers_give_it(pair: dict[str, Any]) -> dict[str, Any]:
        mesh = pair["mesh"]
        return {
            "vertices": mesh["vertices"].astype("float32"),
            "faces": mesh["faces"].astype("int32"),
            **pair["target"],
        }

    def build() -> Iterable[Any]:
        pairs = stoker.read_files({"mesh": f"{job.paths[0]}/m/*.off", "target": f"{job.paths[0]}/t/*.mat"})
        return pairs.take(job.rows).map(as_the_peers_give_it).batch(job.batch_size)

    return [Variant("no settings", build)]


def _tfdata(job: Job) -> list[Variant]:
    import tensorflow as tf

    load = _samples(job).load
    signature = {name: tf.TensorSpec(array.shape, array.dtype) for name, array in load(0).items()}

    def build() -> Iterable[Any]:
        samples = tf.data.Dataset.from_generator(lambda: map(load, range(job.rows)), output_signature=signature)
        return samples.batch(job.batch_size).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()

    return [Variant("generator, prefetch", build)]


def _dataloader(job: Job, tamed: bool = False) -> list[Variant]:
    from torch.utils.data import DataLoader

    from benchmarks.user.meshes import tame_collector

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores

    def arrays(loader: Any) -> Iterator[Any]:
        return ({name: tensor.numpy() for name, tensor in batch.items()} for batch in loader)

    def variant(workers: int, persistent: bool) -> Variant:
        settings = {"persistent_workers": persistent, "worker_init_fn": tame_collector if tamed else None}
        make = functools.partial(DataLoader, _samples(job), job.batch_size, num_workers=workers, **settings)
        if not persistent:
            return Variant(f"{workers} workers", lambda: arrays(make()))
        loader = _Kept(make)  # Its workers end when it is dropped.
        return Variant(f"{workers} persistent workers", lambda: arrays(loader.get()), close=loader.close)

    if tamed:
        return [variant(workers, True) for workers in _WORKERS[1:]]
    return [variant(0, False), *itertools.starmap(variant, itertools.product(_WORKERS, (False, True)))]


class _GrainWorkers:
    """Grain's workers end with their iterator, so all epochs come from one.

    Left alone, they would load the start of the next epoch in a rival's time. They wait for a file named after it.
    """

    def __init__(self, batches: Any, workers: int) -> None:
        import grain

        self._gates = tempfile.TemporaryDirectory()
        self._epochs, self._length = itertools.count(), len(batches)
        gates = self._gates.name

        def when_asked(number: int) -> Any:
            epoch, index = divmod(number, len(batches))
            while os.path.exists(gates) and not os.path.exists(f"{gates}/{epoch}"):
                time.sleep(0.005)
            return batches[index]

        endless = grain.MapDataset.range(2**31).map(when_asked).to_iter_dataset(grain.ReadOptions(0, 0))
        self._iterator = iter(endless.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)))

    def epoch(self) -> Iterator[Any]:
        Path(self._gates.name, str(next(self._epochs))).touch()
        return itertools.islice(self._iterator, self._length)

    def close(self) -> None:
        self._gates.cleanup()
        self._iterator.close()


def _grain(job: Job) -> list[Variant]:
    import grain

    batches = grain.MapDataset.range(job.rows).map(_samples(job).load).batch(job.batch_size)

    def threaded(threads: int) -> Any:
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))

    def in_processes(workers: int) -> Variant:
        kept = _Kept(functools.partial(_GrainWorkers, batches, workers), _GrainWorkers.close)
        return Variant(f"{workers} persistent processes", lambda: kept.get().epoch(), close=kept.close)

    found = [Variant(f"{threads} threads", functools.partial(threaded, threads)) for threads in (0, 2)]
    return [*found, *map(in_processes, _WORKERS[1:])]


def _spdl(job: Job) -> list[Variant]:
    from spdl.pipeline import PipelineBuilder

    from benchmarks.user.meshes import stack

    def build(concurrency: int, pool: _Kept[Executor] | None = None) -> Iterator[Any]:
        pipeline = (
            PipelineBuilder()
            .add_source(range(job.rows))
            .pipe(_samples(job).load, concurrency=concurrency, executor=pool and pool.get(), output_order="input")
            .aggregate(job.batch_size)
            .pipe(stack)
            .add_sink(2)
            .build(num_threads=concurrency)
        )
        with pipeline.auto_stop():
            yield from pipeline

    found = [Variant(f"{threads} threads", functools.partial(build, threads)) for threads in (1, 2)]
    for workers in _WORKERS[1:]:
        pool = _pool(workers)
        name = f"a persistent pool of {workers} processes"
        found.append(Variant(name, functools.partial(build, 4 * workers, pool), close=pool.close))
    return found


def _bare(job: Job) -> list[Variant]:
    from benchmarks.user.meshes import stack, tame_collector

    pool = _pool(2, tame_collector)

    def build() -> Iterator[Any]:
        samples = pool.get().map(_samples(job).load, range(job.rows), chunksize=5)
        for _ in range(math.ceil(job.rows / job.batch_size)):
            yield stack(list(itertools.islice(samples, job.batch_size)))

    return [Variant("collector frozen, with a higher threshold", build, close=pool.close)]


OWN = Throughput(
    "meshes-own",
    rows=600,
    batch_size=30,
    contenders=(
        Contender("Stoker", _stoker, "subject"),
        Contender("tf.data", _tfdata),
        Contender("DataLoader", _dataloader),
        Contender("Grain", _grain),
        Contender("SPDL", _spdl),
        # Not a setting of the loader but a cure that its user would have to find, so it is shown and not scored.
        Contender("DataLoader with a tamed collector", functools.partial(_dataloader, tamed=True), "limit"),
        Contender("two bare processes", _bare, "limit"),
    ),
    must=1.7,
    goal=2.7,
    files=MeshFiles(),
    trial_rows=180,  # six batches, which one, two or three workers share evenly
)

READ_FILES = dataclasses.replace(
    OWN,
    name="meshes",
    contenders=(Contender("Stoker", _read_files, "subject"), *(c for c in OWN.contenders if c.role == "peer")),
    must=15,
    goal=30,
)
