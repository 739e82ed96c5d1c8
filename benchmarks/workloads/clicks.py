"""Examples shaped like Criteo's click logs: 13 float counts, a label and 26 category ids."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from benchmarks import tfdata
from benchmarks.contract import Contender, Job, Variant
from benchmarks.data import Files, new_example
from benchmarks.throughput import Throughput

FLOATS = [f"I{number}" for number in range(1, 14)]
INTS = ["label", *(f"C{number}" for number in range(1, 27))]
DTYPES = dict.fromkeys(FLOATS, "float32") | dict.fromkeys(INTS, "int64")


def _records(rng: np.random.Generator) -> Iterator[bytes]:
    example = new_example()
    feature = example.features.feature
    lists = [feature[name].float_list.value for name in FLOATS] + [feature[name].int64_list.value for name in INTS]
    for values in lists:
        values.append(0)
    # From a handful of categories to 32-bit hashes. Ids are log-uniform within each, so the length of a
    # varint changes from record to record, and a parser cannot learn it.
    id_bits = rng.permutation(np.linspace(2, 32, len(INTS) - 1))
    while True:
        counts = np.floor(rng.lognormal(1, 2, len(FLOATS)))
        ids = np.exp2(rng.random(len(id_bits)) * id_bits).astype(np.int64) - 1
        for values, value in zip(lists, [*counts.tolist(), int(rng.random() < 0.25), *ids.tolist()], strict=True):
            values[0] = value
        yield example.SerializeToString()


def _stoker(job: Job) -> list[Variant]:
    import stoker

    features = {name: stoker.Fixed(dtype) for name, dtype in DTYPES.items()}
    return [Variant("no settings", lambda: stoker.read_tfrecord(job.paths, features).batch(job.batch_size))]


def _tfdata(job: Job) -> list[Variant]:
    import tensorflow as tf

    features = {name: tf.io.FixedLenFeature((), dtype) for name, dtype in DTYPES.items()}
    return tfdata.variants(job, lambda batch: tf.io.parse_example(batch, features))


CLICKS = Throughput(
    "clicks",
    rows=409_600,
    batch_size=4096,
    contenders=(Contender("Stoker", _stoker, "subject"), Contender("tf.data", _tfdata)),
    must=8,
    goal=15,
    files=Files("clicks", _records),
)
