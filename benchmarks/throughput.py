"""Races contenders over whole epochs: choose each one's settings, warm up, time interleaved rounds, compare data."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from benchmarks.contract import BenchmarkError, Contender, Job, Options, Row, Variant
from benchmarks.data import Files
from benchmarks.digest import Digest, digest, require_same
from benchmarks.process import peak_bytes, process

_TRIAL_SECONDS = 1.0
_FINALISTS = 3


class Epoch(NamedTuple):
    rows: int
    seconds: float
    cpu_seconds: float

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


@dataclasses.dataclass(frozen=True)
class Score:
    contender: Contender
    variant: str
    epochs: list[Epoch]
    peak_bytes: int

    @property
    def rate(self) -> float:
        return statistics.median(epoch.rate for epoch in self.epochs)

    @property
    def cpu_seconds(self) -> float:
        return statistics.median(epoch.cpu_seconds for epoch in self.epochs)


@dataclasses.dataclass(frozen=True)
class Throughput:
    """A workload that is scored in rows a second. `must` and `goal` are ratios to the best peer."""

    name: str
    rows: int
    batch_size: int
    contenders: tuple[Contender, ...]
    must: float
    goal: float | None = None
    files: Files | None = None
    digest: Callable[..., Digest] = digest  # what must be the same for every contender

    def run(self, options: Options) -> Row:
        return self._row(self.measure(options))

    def measure(self, options: Options) -> list[Score]:
        entered = [c for c in self.contenders if not options.only or c.name.lower() == options.only.lower()]
        if not entered:
            raise BenchmarkError(f"--only must be one of {', '.join(c.name for c in self.contenders)}.")
        rows = options.scaled(self.rows)
        job = Job(rows, self.batch_size, self.files.ready(options.data, rows) if self.files else [])
        chosen = {}
        for contender in entered:
            # In a process that then ends, so that the variants that lose do not count towards peak memory.
            with process(contender.name) as trials:
                chosen[contender] = trials.call(_fastest, contender, job)
            print(f"{self.name}: {contender.name} runs with {chosen[contender]}", file=sys.stderr)

        with contextlib.ExitStack() as stack:
            processes = {c: stack.enter_context(process(c.name)) for c in entered}
            epochs: dict[Contender, list[Epoch]] = {c: [] for c in entered}
            for number in range(1 + options.rounds):
                first = number % len(entered)  # Nobody always runs in the wake of the same rival.
                for c in entered[first:] + entered[:first]:
                    epoch = processes[c].call(_timed, c, job, chosen[c])
                    if epoch.rows != rows:
                        raise BenchmarkError(f"{c.name} gave {epoch.rows} rows of {rows}.")
                    epochs[c].append(epoch)
            scores = [Score(c, chosen[c], epochs[c][1:], processes[c].call(peak_bytes)) for c in entered]
            # Last, since hashing takes memory, and a slow consumer fills every prefetch buffer.
            require_same({c.name: processes[c].call(_digest, c, job, chosen[c], self.digest) for c in entered})
        return scores

    def _row(self, scores: list[Score]) -> Row:
        ours = next((score for score in scores if score.contender.role == "subject"), None)
        peers = sorted((score for score in scores if score.contender.role == "peer"), key=lambda score: -score.rate)
        limits = [score for score in scores if score.contender.role == "limit"]
        ratio = ours.rate / peers[0].rate if ours and peers else None
        pair = [ours, peers[0] if peers else None]

        def target(factor: float) -> str:
            return f"{factor:g}x" + ("" if ratio is None else " (met)" if ratio >= factor else " (missed)")

        return Row(
            self.name,
            _rate(ours.rate) if ours else "-",
            "; ".join(
                [f"{score.contender.name} {_rate(score.rate)}" for score in peers]
                + [f"limit: {score.contender.name} {_rate(score.rate)}" for score in limits]
            )
            or "-",
            "-" if ratio is None else f"{ratio:.2f}x",
            target(self.must),
            target(self.goal) if self.goal else "-",
            " / ".join(f"{score.cpu_seconds:.2f}" if score else "-" for score in pair),
            " / ".join(f"{score.peak_bytes / 1e6:.0f}" if score else "-" for score in pair),
            ("; ".join(_note(score) for score in scores),),
        )


def _note(score: Score) -> str:
    rates = [epoch.rate for epoch in score.epochs]
    return f"{score.contender.name} ({score.variant}) {_rate(min(rates))} to {_rate(max(rates))}"


def _rate(rate: float) -> str:
    if rate >= 1e6:
        return f"{rate / 1e6:.2f}M"
    return f"{rate / 1e3:.{0 if rate >= 1e5 else 1}f}k" if rate >= 1e3 else f"{rate:.0f}"


# What follows runs in the contender's process.


def _fastest(contender: Contender, job: Job) -> str:
    variants = contender.variants(job)
    if len(variants) > 1:
        _epoch(variants[0], _TRIAL_SECONDS)  # The first pipeline pays for the library's start.
        variants = sorted(variants, key=lambda variant: -_epoch(variant, _TRIAL_SECONDS).rate)[:_FINALISTS]
        # One short trial is noisy, and is unfair to a pipeline that tunes itself as it goes.
        variants.sort(key=lambda variant: -max(_epoch(variant).rate for _ in range(2)))
    return variants[0].name


def _variant(contender: Contender, job: Job, name: str) -> Variant:
    return next(variant for variant in contender.variants(job) if variant.name == name)


def _timed(contender: Contender, job: Job, name: str) -> Epoch:
    variant = _variant(contender, job, name)
    epoch = _epoch(variant)
    return epoch._replace(rows=min(epoch.rows, job.rows)) if variant.pads else epoch


def _digest(contender: Contender, job: Job, name: str, summarise: Callable[..., Digest]) -> Digest:
    variant = _variant(contender, job, name)
    return summarise(variant.build(), ordered=variant.ordered)


def _epoch(variant: Variant, most_seconds: float = math.inf) -> Epoch:
    """Timed to the last batch. After it, tf.data can sit idle for a second while its tuner's thread ends."""
    rows, seconds, cpu, start = 0, 0.0, time.process_time(), time.perf_counter()
    for batch in variant.build():
        rows += len(next(iter(batch.values())) if isinstance(batch, Mapping) else batch)
        if (seconds := time.perf_counter() - start) > most_seconds:
            break
    epoch = Epoch(rows, seconds, time.process_time() - cpu)
    gc.collect()  # A pipeline that lingers in a cycle would keep its threads while a rival is timed.
    return epoch
