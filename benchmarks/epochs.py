"""What runs in a contender's own process: trials of its variants, timed epochs and digests."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks import tree
from benchmarks.contract import Contender, Job, Variant
from benchmarks.digest import Digest

_FINALISTS = 3

_entered: dict[str, Variant] = {}  # kept from call to call, so that a variant's workers last from round to round


class Epoch(NamedTuple):
    rows: int
    seconds: float
    cpu_seconds: float

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


def rows_in(batch: Any) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, Mapping) else batch)


def fastest(contender: Contender, job: Job, trial_seconds: float = 1.0) -> str:
    variants = contender.variants(job)
    if len(variants) > 1:
        _trial(variants[0], 1, trial_seconds)  # The first pipeline pays for the library's start.
        variants = sorted(variants, key=lambda variant: -_trial(variant, 1, trial_seconds))[:_FINALISTS]
        # One short trial is noisy, and is unfair to a pipeline that tunes itself as it goes.
        variants.sort(key=lambda variant: -_trial(variant, 2, math.inf))
    return variants[0].name


def _trial(variant: Variant, epochs: int, most_seconds: float) -> float:
    if variant.close is None:
        return max(_epoch(variant, most_seconds).rate for _ in range(epochs))
    try:
        _epoch(variant)  # Workers that persist are started in the warm-up of the race too.
        return max(_epoch(variant).rate for _ in range(epochs))
    finally:
        variant.close()


def variant_named(contender: Contender, job: Job, name: str) -> Variant:
    return next(variant for variant in contender.variants(job) if variant.name == name)


def enter(contender: Contender, job: Job, name: str | None = None) -> None:
    _entered[contender.name] = variant_named(contender, job, name) if name else contender.variants(job)[0]


def leave(contender: Contender) -> None:
    if close := _entered.pop(contender.name).close:
        close()


def timed(contender: Contender, job: Job) -> Epoch:
    variant = _entered[contender.name]
    epoch = _epoch(variant)
    return epoch._replace(rows=min(epoch.rows, job.rows)) if variant.pads else epoch


def digested(contender: Contender, summarise: Callable[..., Digest]) -> Digest:
    variant = _entered[contender.name]
    return summarise(variant.build(), ordered=variant.ordered)


def _epoch(variant: Variant, most_seconds: float = math.inf) -> Epoch:
    """Timed to the last batch. After it, tf.data can sit idle for a second while its tuner's thread ends."""
    rows, seconds, cpu, start = 0, 0.0, tree.cpu_seconds(), time.perf_counter()
    for batch in variant.build():
        rows += rows_in(batch)
        if (seconds := time.perf_counter() - start) > most_seconds:
            break
    epoch = Epoch(rows, seconds, tree.cpu_seconds() - cpu)
    gc.collect()  # A pipeline that lingers in a cycle would keep its threads while a rival is timed.
    return epoch
