"""Examples with one bytes feature that holds 377 float64 values, in order and shuffled."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks import tfdata
from benchmarks.contract import Contender, Job, Variant
from benchmarks.data import Files, new_example
from benchmarks.throughput import Throughput

WIDTH = 377


def _records(rng: np.random.Generator) -> Iterator[bytes]:
    while True:
        example = new_example()
        example.features.feature["feats"].bytes_list.value[:] = [rng.standard_normal(WIDTH).tobytes()]
        yield example.SerializeToString()


def _stoker(job: Job, shuffle: bool = False) -> list[Variant]:
    import stoker

    def build() -> Iterable[Any]:
        records = stoker.read_tfrecord(job.paths, {"feats": stoker.Raw("float64", (WIDTH,))})
        batches = (records.shuffle() if shuffle else records).batch(job.batch_size)
        return batches.repeat(job.epochs) if job.epochs > 1 else batches

    return [Variant("no settings", build, ordered=not shuffle)]


def _tfdata(job: Job, shuffle_buffer: int | None = None) -> list[Variant]:
    import tensorflow as tf

    def parse(batch: Any) -> Any:
        parsed = tf.io.parse_example(batch, {"feats": tf.io.FixedLenFeature((), tf.string)})
        return {"feats": tf.io.decode_raw(parsed["feats"], tf.float64)}

    return tfdata.variants(job, parse, shuffle_buffer)


FILES = Files("records", _records)
RECORDS = Throughput(
    "records",
    rows=204_800,
    batch_size=1024,
    contenders=(Contender("Stoker", _stoker, "subject"), Contender("tf.data", _tfdata)),
    must=5,
    goal=9,
    files=FILES,
)
SHUFFLED = Throughput(
    "shuffled",
    rows=RECORDS.rows,
    batch_size=RECORDS.batch_size,
    contenders=(
        Contender("Stoker", functools.partial(_stoker, shuffle=True), "subject"),
        Contender("tf.data", functools.partial(_tfdata, shuffle_buffer=10_000)),
    ),
    must=4,
    goal=7,
    files=FILES,
)
