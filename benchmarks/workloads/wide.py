"""Examples with one list of 15,000 floats."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from benchmarks import tfdata
from benchmarks.contract import Contender, Job, Variant
from benchmarks.data import Files, new_example
from benchmarks.throughput import Throughput

WIDTH = 15_000


def _records(rng: np.random.Generator) -> Iterator[bytes]:
    while True:
        example = new_example()
        example.features.feature["values"].float_list.value.extend(rng.random(WIDTH, np.float32).tolist())
        yield example.SerializeToString()


def _stoker(job: Job) -> list[Variant]:
    import stoker

    features = {"values": stoker.Fixed("float32", (WIDTH,))}
    return [Variant("no settings", lambda: stoker.read_tfrecord(job.paths, features).batch(job.batch_size))]


def _tfdata(job: Job) -> list[Variant]:
    import tensorflow as tf

    features = {"values": tf.io.FixedLenFeature((WIDTH,), tf.float32)}
    return tfdata.variants(job, lambda batch: tf.io.parse_example(batch, features))


WIDE = Throughput(
    "wide",
    rows=8192,
    batch_size=256,
    contenders=(Contender("Stoker", _stoker, "subject"), Contender("tf.data", _tfdata)),
    must=2.5,
    goal=3.5,
    files=Files("wide", _records),
)
