"""A trainer that holds the GIL for the whole of each step, and counts how long its loader makes it wait."""

from __future__ import annotations

import gc
import time
from typing import NamedTuple

from benchmarks import tree
from benchmarks.contract import BenchmarkError, Contender, Job
from benchmarks.epochs import rows_in, variant_named

_ALONE_SECONDS = 0.25


class Training(NamedTuple):
    first_wait_seconds: float  # from building the pipeline, and left out of the next two
    waiting: float  # the share of the time
    batch_seconds: float  # a step and a wait
    slowdown: float  # of the bytecode: 0.1 if it takes a tenth longer than with no loader running
    cpu_seconds: float  # for one epoch, the trainer's own included


def _step(seconds: float) -> int:
    """Counts the turns of a loop until a deadline. A fixed number of turns would ease the pace when slowed."""
    turns, deadline = 0, time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        total = 0
        for number in range(100):
            total += number * number
        turns += 1
    return turns


def train(contender: Contender, job: Job, name: str, step_seconds: float) -> Training:
    """With steps of no length, this measures the loader running free."""
    variant = variant_named(contender, job, name)
    turns_alone = _step(_ALONE_SECONDS)

    cpu, start = tree.cpu_seconds(), time.perf_counter()
    batches = iter(variant.build())
    rows = rows_in(next(batches))
    first = arrived = time.perf_counter()
    steps, turns, waited = 0, 0, 0.0
    while rows < job.rows * job.epochs:
        turns += _step(step_seconds)
        asked = time.perf_counter()
        batch = next(batches, None)  # This also frees the batch before, which counts as waiting.
        arrived = time.perf_counter()
        if batch is None:
            break
        steps, rows, waited = steps + 1, rows + rows_in(batch), waited + arrived - asked
    cpu = tree.cpu_seconds() - cpu
    if rows != job.rows * job.epochs or next(batches, None) is not None:
        raise BenchmarkError(f"{contender.name} did not give {job.epochs} epochs of {job.rows} rows.")
    del batches
    gc.collect()

    speed_alone = (turns_alone + _step(_ALONE_SECONDS)) / (2 * _ALONE_SECONDS)
    seconds = arrived - first
    slowdown = speed_alone * (seconds - waited) / turns - 1 if turns else 0.0
    return Training(first - start, waited / seconds, seconds / steps, slowdown, cpu / job.epochs)
