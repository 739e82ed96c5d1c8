"""The ways in which an expert might set tf.data up to read Examples. The harness keeps the fastest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.contract import Job, Variant

# Parsing one record at a time is several times slower than any of these, and so is not tried.
_BUFFERS_KIB = (64, 256, 1024, 8192)


def variants(job: Job, parse: Callable[[Any], Any], shuffle_buffer: int | None = None) -> list[Variant]:
    """`parse` takes a batch of serialised records."""
    import tensorflow as tf

    auto = tf.data.AUTOTUNE

    def batches(paths: Any, kib: int, readers: int | None = None) -> Any:
        records = tf.data.TFRecordDataset(paths, buffer_size=kib << 10, num_parallel_reads=readers)
        return (records.shuffle(shuffle_buffer) if shuffle_buffer else records).batch(job.batch_size)

    def whole_files(kib: int) -> Any:
        # Threads hand over batches here, where parallel reads hand over single records.
        return tf.data.Dataset.from_tensor_slices(job.paths).interleave(
            lambda path: batches(path, kib).map(parse), len(job.paths), num_parallel_calls=auto
        )

    shapes: list[tuple[str, Callable[[int], Any], bool]] = [
        ("batch, parse", lambda kib: batches(job.paths, kib).map(parse), True),
        ("batch, parallel parse", lambda kib: batches(job.paths, kib).map(parse, auto), True),
        ("parallel reads, batch, parallel parse", lambda kib: batches(job.paths, kib, auto).map(parse, auto), False),
    ]
    if not shuffle_buffer:  # A batch drawn from one file is a weaker shuffle than the one asked for.
        shapes.append(("interleaved files that each batch and parse", whole_files, False))

    def build(shape: Callable[[int], Any], kib: int, ordered: bool) -> Iterable[Any]:
        options = tf.data.Options()
        options.deterministic = ordered
        epochs = shape(kib).repeat(job.epochs) if job.epochs > 1 else shape(kib)
        return epochs.prefetch(auto).with_options(options).as_numpy_iterator()

    found = []
    for name, shape, keeps_order in shapes:
        ordered = keeps_order and not shuffle_buffer
        for kib in _BUFFERS_KIB:
            label = f"{name}, prefetch, {kib} KiB read buffer{'' if ordered else ', not deterministic'}"
            found.append(Variant(label, functools.partial(build, shape, kib, ordered), ordered))
    return found
