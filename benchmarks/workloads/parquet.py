"""The click logs of `clicks`, as Parquet files that pyarrow wrote with its defaults and page checksums.

Ray listens on every interface, so Ray Data enters only in a network namespace that has nothing but loopback:

    unshare -n sh -c 'ip link set lo up && python -m benchmarks parquet'
"""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contract import Contender, Job, Variant
from benchmarks.data import SHARDS, warmed, written
from benchmarks.epochs import rows_in
from benchmarks.throughput import Throughput
from benchmarks.workloads.clicks import FLOATS, INTS


class _Files:
    def ready(self, root: Path, rows: int) -> list[str]:
        return warmed(written(root / f"parquet-{rows}", _write, rows).glob("*.parquet"))


def _write(folder: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    rng = np.random.default_rng(0)
    id_bits = rng.permutation(np.linspace(2, 32, len(INTS) - 1))
    for shard in range(SHARDS):
        count = len(range(shard, rows, SHARDS))
        counts = [np.floor(rng.lognormal(1, 2, count)).astype(np.float32) for _ in FLOATS]
        ids = [np.exp2(rng.random(count) * bits).astype(np.int64) - 1 for bits in id_bits]
        table = pa.table([*counts, (rng.random(count) < 0.25).astype(np.int64), *ids], FLOATS + INTS)
        pq.write_table(table, folder / f"part-{shard}.parquet", write_page_checksum=True)


def _stoker(job: Job) -> list[Variant]:
    import stoker

    return [Variant("no settings", lambda: stoker.read_parquet(job.paths).batch(job.batch_size))]


def _sliced(tables: Iterable[Any], size: int) -> Iterator[dict[str, Any]]:
    """Batches of arrays, from Arrow batches of any size. Only a batch that spans two of them is copied."""
    rest: dict[str, Any] = {}
    for table in tables:
        columns = {name: column.to_numpy() for name, column in zip(table.schema.names, table.columns, strict=True)}
        start, count = 0, len(table)
        if rest:
            start = size - rows_in(rest)
            rest = {name: np.concatenate([rest[name], values[:start]]) for name, values in columns.items()}
            if start > count:
                continue
            yield rest
        if not start and count == size:
            yield columns
            continue
        stop = count - (count - start) % size
        for first in range(start, stop, size):
            yield {name: values[first : first + size] for name, values in columns.items()}
        rest = {name: values[stop:] for name, values in columns.items()} if stop < count else {}
    if rest:
        yield rest


def _pyarrow(multiples: tuple[int, ...], job: Job) -> list[Variant]:
    import pyarrow.parquet as pq

    def read(rows: int, threads: bool, mapped: bool) -> Iterator[dict[str, Any]]:
        options = {"memory_map": mapped, "pre_buffer": not mapped, "page_checksum_verification": True}
        files = (pq.ParquetFile(path, **options) for path in job.paths)
        return _sliced(
            (part for file in files for part in file.iter_batches(rows, use_threads=threads)), job.batch_size
        )

    sizes = [job.batch_size * times for times in multiples]
    return [
        Variant(
            f"batch_size={rows}, use_threads={threads}, memory_map={mapped}",
            functools.partial(read, rows, threads, mapped),
        )
        for rows, threads, mapped in itertools.product(sizes, (True, False), (True, False))
    ]


def _scan_options() -> Any:
    import pyarrow.dataset

    return pyarrow.dataset.ParquetFragmentScanOptions(page_checksum_verification=True)


def _hugging_face(job: Job) -> list[Variant]:
    home = tempfile.mkdtemp(prefix="stoker-bench-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    os.environ.update(HF_HOME=home, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import datasets

    def read(rows: int) -> Iterator[dict[str, Any]]:
        # Streamed, since otherwise it converts the files first, and then reads no Parquet.
        dataset = datasets.IterableDataset.from_parquet(
            job.paths, batch_size=rows, fragment_scan_options=_scan_options()
        )
        return _sliced(dataset.with_format("arrow").iter(rows), job.batch_size)

    sizes = [job.batch_size * times for times in (1, 16)]
    return [Variant(f"streaming, batch_size={rows}", functools.partial(read, rows)) for rows in sizes]


def _ray(job: Job) -> list[Variant]:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0")
    import ray

    def read(blocks: int | None) -> Iterable[Any]:
        if not ray.is_initialized():
            ray.init("local", include_dashboard=False, logging_level="error", log_to_driver=False)
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars, context.execution_options.preserve_order = False, True
            context.use_datasource_v2 = False  # That reader sets its own scan options, and so checks no checksums.
        dataset = ray.data.read_parquet(job.paths, override_num_blocks=blocks, fragment_scan_options=_scan_options())
        return dataset.iter_batches(batch_size=job.batch_size, prefetch_batches=4)

    return [
        Variant(f"override_num_blocks={blocks}", functools.partial(read, blocks), close=ray.shutdown)
        for blocks in (None, len(job.paths))
    ]


def _has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


PARQUET = Throughput(
    "parquet",
    rows=2_000_000,
    batch_size=4096,
    contenders=(
        Contender("Stoker", _stoker, "subject"),
        Contender("pyarrow", functools.partial(_pyarrow, (1,))),
        Contender("pyarrow, large reads sliced", functools.partial(_pyarrow, (4, 16, 64))),
        Contender("Hugging Face", _hugging_face),
        *([Contender("Ray Data", _ray)] if _has_only_loopback() else []),
    ),
    must=1.2,
    files=_Files(),
)
