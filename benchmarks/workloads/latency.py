"""A map that waits 10 ms for each element, from a cold start: how soon does a loader find that it needs threads?"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import statistics
import sys
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import tree
from benchmarks.contract import BenchmarkError, Contender, Job, Options, Row, Variant, in_turn
from benchmarks.epochs import variant_named
from benchmarks.process import process
from benchmarks.report import rate_text, verdict
from benchmarks.user.functions import wait_10ms

THREADS = (16, 64, 256)
BATCH_SIZE = 32
_JOB = Job(1_000_000, BATCH_SIZE, [])  # more than anyone reads in the time
_LEAST_RATE = 1500
_WINDOW_SECONDS, _MOST_SECONDS, _END_SECONDS = 0.25, 2, 3


def _stoker(job: Job) -> list[Variant]:
    import stoker

    return [Variant("no settings", lambda: stoker.range(job.rows).map(wait_10ms).batch(job.batch_size))]


def _tfdata(job: Job, by_hand: bool) -> list[Variant]:
    import tensorflow as tf

    def build(wrapper: Any, calls: int) -> Iterable[Any]:
        numbers = tf.data.Dataset.range(job.rows).map(lambda number: wrapper(wait_10ms, [number], tf.int64), calls)
        options = tf.data.Options()
        if by_hand:  # The shared pool has a thread for each core, however many calls are asked for.
            options.threading.private_threadpool_size = calls
        return numbers.batch(job.batch_size).prefetch(tf.data.AUTOTUNE).with_options(options).as_numpy_iterator()

    if not by_hand:
        return [Variant("py_function", functools.partial(build, tf.py_function, tf.data.AUTOTUNE))]
    return [
        Variant(f"{name}, {calls} calls and private threads", functools.partial(build, getattr(tf, name), calls))
        for name in ("py_function", "numpy_function")
        for calls in THREADS
    ]


def _grain(job: Job) -> list[Variant]:
    import grain

    def build(threads: int) -> Iterable[Any]:
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        return grain.MapDataset.range(job.rows).map(wait_10ms).to_iter_dataset(options).batch(job.batch_size)

    return [Variant(f"{threads} threads", functools.partial(build, threads)) for threads in THREADS]


STOKER = Contender("Stoker", _stoker, "subject")
_CONTENDERS = (
    STOKER,
    Contender("tf.data AUTOTUNE", functools.partial(_tfdata, by_hand=False)),
    Contender("tf.data by hand", functools.partial(_tfdata, by_hand=True)),
    Contender("Grain by hand", _grain),
)


class _Start(NamedTuple):
    reached_seconds: float  # infinite if never
    late_rate: float
    cpu_seconds: float


def first_reached(arrivals: list[float], batch_size: int, rate: float) -> float:
    """The first arrival at which the trailing window holds enough batches for `rate`."""
    for count, now in enumerate(arrivals, 1):
        if (count - bisect.bisect_right(arrivals, now - _WINDOW_SECONDS)) * batch_size >= rate * _WINDOW_SECONDS:
            return now
    return math.inf


def _start(variant: Variant) -> _Start:
    arrivals, batches, cpu, start = [], [], tree.cpu_seconds(), time.perf_counter()
    iterator = iter(variant.build())
    for batch in iterator:
        if (now := time.perf_counter() - start) > _END_SECONDS:
            break
        arrivals.append(now)
        batches.append(batch)
    cpu = tree.cpu_seconds() - cpu
    for first, batch in zip(itertools.count(0, BATCH_SIZE), batches):
        if not np.array_equal(batch, np.arange(first, first + BATCH_SIZE)):
            raise BenchmarkError(f"With {variant.name}, the batch that should count from {first} is {batch}.")
    late_rate = BATCH_SIZE * sum(now > _MOST_SECONDS for now in arrivals) / (_END_SECONDS - _MOST_SECONDS)
    return _Start(first_reached(arrivals, BATCH_SIZE, _LEAST_RATE), late_rate, cpu)


def _fastest(contender: Contender) -> str:
    variants = contender.variants(_JOB)
    return (max(variants, key=lambda variant: _start(variant).late_rate) if variants[1:] else variants[0]).name


def _cold_start(contender: Contender, name: str) -> _Start:
    return _start(variant_named(contender, _JOB, name))


def _text(start: _Start) -> str:
    when = "never" if math.isinf(start.reached_seconds) else f"in {start.reached_seconds:.2f} s"
    return f"{rate_text(start.late_rate)} ({_LEAST_RATE:,}/s {when})"


def _note(name: str, variant: str, starts: list[_Start]) -> str:
    least, most = (pick(starts, key=lambda start: start.late_rate) for pick in (min, max))
    return f"{name} ({variant}) {_text(least)} to {_text(most)}"


class Latency:
    name = "latency"

    def run(self, options: Options) -> Row:
        """Ignores `scale`, since a round lasts a fixed time. There is no warm-up: each has a fresh process."""
        entered, chosen = options.entered(_CONTENDERS), {}
        for c in entered:
            with process(c.name) as trials:
                chosen[c] = trials.call(_fastest, c)
            print(f"{self.name}: {c.name} runs with {chosen[c]}", file=sys.stderr)
        starts: dict[Contender, list[_Start]] = {c: [] for c in entered}
        for number in range(options.rounds):
            for c in in_turn(entered, number):
                with process(c.name) as fresh:
                    starts[c].append(fresh.call(_cold_start, c, chosen[c]))

        peers = {c: _Start(*map(statistics.median, zip(*starts[c], strict=True))) for c in entered}
        ours = peers.pop(STOKER, None)
        best = max(peers.values(), key=lambda start: start.late_rate, default=None)
        met = ours.reached_seconds <= _MOST_SECONDS and ours.late_rate >= _LEAST_RATE if ours else None
        return Row(
            self.name,
            _text(ours) if ours else "-",
            "; ".join(f"{c.name} {_text(start)}" for c, start in peers.items()) or "-",
            f"{ours.late_rate / best.late_rate:.2f}x" if ours and best and best.late_rate else "-",
            verdict(f"{_LEAST_RATE:,}/s within {_MOST_SECONDS} s", met),
            "-",
            " / ".join(f"{start.cpu_seconds:.2f}" if start else "-" for start in (ours, best)),
            "-",
            (
                f"rates are from second {_MOST_SECONDS} to {_END_SECONDS} of a cold start. "
                + "; ".join(_note(c.name, chosen[c], starts[c]) for c in entered),
            ),
        )


LATENCY = Latency()
