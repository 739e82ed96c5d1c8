"""`wide` from an S3 server on loopback, against range reads that parse nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import tempfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import s3
from benchmarks.contract import BenchmarkError, Contender, Job, Options, Row, Variant
from benchmarks.digest import Digest, digest, require_same
from benchmarks.proxy import proxy
from benchmarks.throughput import Throughput
from benchmarks.workloads import wide

_RANGE_BYTES = 8 << 20
_RANKS = 4


@dataclasses.dataclass(frozen=True)
class RemoteJob(Job):
    port: int = 0
    direct_port: int = 0  # of the server itself, behind any proxy


def _dataset(job: RemoteJob, paths: Any = None) -> Any:
    import stoker

    features = {"values": stoker.Fixed("float32", (wide.WIDTH,))}
    return stoker.read_tfrecord(paths or f"s3://{s3.BUCKET}/wide/", features, storage_options=s3.options(job.port))


def _stoker(job: RemoteJob) -> list[Variant]:
    return [Variant("no settings", lambda: _dataset(job).batch(job.batch_size))]


class _Ranges:
    """Each range is credited with the rows that end in it."""

    def __init__(self, job: RemoteJob, threads: int) -> None:
        self._job, self._threads, self._store = job, threads, s3.client(job.port)
        self._objects = sorted((meta["path"], meta["size"]) for meta in self._store.list("wide").collect())

    def blocks(self) -> Iterator[Any]:
        ranges = (
            (key, start, min(start + _RANGE_BYTES, size))
            for key, size in self._objects
            for start in range(0, size, _RANGE_BYTES)
        )
        with ThreadPoolExecutor(self._threads) as pool:
            sent = (pool.submit(self._store.get_range, key, start=start, end=stop) for key, start, stop in ranges)
            flying = deque(itertools.islice(sent, 2 * self._threads))
            while flying:
                yield flying.popleft().result()
                flying.extend(itertools.islice(sent, 1))

    def __iter__(self) -> Iterator[np.ndarray]:
        row_bytes, fetched = sum(size for _, size in self._objects) // self._job.rows, 0
        for block in self.blocks():
            rows = (fetched + len(block)) // row_bytes - fetched // row_bytes
            fetched += len(block)
            yield np.empty((rows, 0))


def _ranges(job: RemoteJob) -> list[Variant]:
    return [Variant(f"{count} threads", lambda count=count: _Ranges(job, count)) for count in (2, 4, 8, 16, 32)]


def _no_digest(batches: Iterable[Any], *, ordered: bool) -> Digest:
    """One side has no rows to compare, so `_check` compares each side with the files instead."""
    return Digest(
        sum(len(batch["values"] if isinstance(batch, dict) else batch) for batch in batches), 0, frozenset(), 0, None
    )


@dataclasses.dataclass(frozen=True)
class Remote(Throughput):
    delay: float = 0.0  # seconds added to each request

    @contextlib.contextmanager
    def served(self, job: Job) -> Iterator[RemoteJob]:
        if not s3.program() or not s3.only_loopback_is_up():
            raise BenchmarkError(f"{self.name} needs SeaweedFS ({s3.INSTALL}), and to run under tests/loopback-only.")
        with contextlib.ExitStack() as stack:
            direct = stack.enter_context(s3.server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            for path in job.paths:
                s3.client(direct).put(f"wide/{os.path.basename(path)}", Path(path), use_multipart=False)
            os.sync()  # Or the first rounds would run beside the kernel's writing.
            port = stack.enter_context(proxy(direct, self.delay)).port if self.delay else direct
            yield RemoteJob(**vars(job), port=port, direct_port=direct)

    def run(self, options: Options) -> Row:
        with self.served(self.job(options)) as job:
            row = self.row(self.race(job, options))
            note = _check(dataclasses.replace(job, port=job.direct_port))
        return dataclasses.replace(row, notes=(*row.notes, note))


def _check(job: RemoteJob) -> str:
    sources = {"S3": _dataset(job), "the files": _dataset(job, job.paths)}
    require_same({name: digest(rows.batch(job.batch_size), ordered=True) for name, rows in sources.items()})
    fetched = stored = 0
    for block in _Ranges(job, 4).blocks():
        fetched = zlib.crc32(block, fetched)
    for path in job.paths:
        stored = zlib.crc32(Path(path).read_bytes(), stored)
    if fetched != stored:
        raise BenchmarkError("The range reads differ from the files.")
    share, most = sum(map(os.path.getsize, job.paths)) / _RANKS, 0
    for rank in range(_RANKS):
        with proxy(job.port) as counter:
            rows = _dataset(dataclasses.replace(job, port=counter.port)).distribute(rank, _RANKS)
            with rows.batch(job.batch_size).loader() as loader:
                deque(loader, 0)
            most = max(most, counter.sent_bytes())
    row_kb = share * _RANKS / job.rows / 1000
    return f"a row is {row_kb:.1f} kB; each of {_RANKS} ranks fetches at most {most / share:.3f}x its share"


def _workload(name: str, delay: float) -> Remote:
    contenders = (Contender("Stoker", _stoker, "subject"), Contender("range reads", _ranges))
    return Remote(
        name, wide.WIDE.rows, wide.WIDE.batch_size, contenders, 0.85, 0.98, wide.WIDE.files, _no_digest, delay=delay
    )


NEAR, FAR = _workload("remote", 0.0), _workload("remote-30ms", 0.03)
