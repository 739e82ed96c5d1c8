"""The pipelines on which Stoker's own choices are held against hand-set ones."""

from __future__ import annotations

import dataclasses

from benchmarks.contract import Contender, Job, Variant
from benchmarks.sweep import SETTINGS, Setting, Sweep
from benchmarks.throughput import Throughput
from benchmarks.user.functions import hash_256kb
from benchmarks.workloads import clicks, latency, meshes, records, tiny, wide


def _hashing(job: Job) -> list[Variant]:
    import stoker

    return [Variant("no settings", lambda: stoker.range(job.rows).map(hash_256kb).batch(job.batch_size))]


SWEEPS = (
    *map(Sweep, (records.RECORDS, records.SHUFFLED, clicks.CLICKS, wide.WIDE, tiny.TINY)),
    Sweep(dataclasses.replace(meshes.OWN, rows=240)),  # so that an epoch is about as long as a round
    Sweep(
        Throughput("latency", 8192, latency.BATCH_SIZE, (latency.STOKER,)),
        (*SETTINGS, *(Setting("threads", count) for count in latency.THREADS)),
    ),
    Sweep(Throughput("gil-free", 2048, 32, (Contender("Stoker", _hashing, "subject"),))),
)
