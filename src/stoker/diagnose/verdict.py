"""Judges a loop from its stopwatch alone: whether input holds it up."""

from __future__ import annotations

import dataclasses
from time import perf_counter

from stoker.diagnose.findings import Gpu, Span
from stoker.diagnose.gpus import Gpus
from stoker.diagnose.report import Report
from stoker.diagnose.stopwatch import Reading, Stopwatch
from stoker.words import duration, number

_INPUT_BOUND = 0.1  # the share of its time that the loop waits
_FEWEST_ELEMENTS, _FEWEST_SECONDS = 4, 0.2
_GPU_MEMORY_SECONDS = 1.0  # NVML's figure is for about this much of the past.


def is_long_enough(run: Reading) -> bool:
    return run.elements >= _FEWEST_ELEMENTS and run.seconds >= _FEWEST_SECONDS


def judge(pipeline: str, unit: str, start: Reading, now: Reading, first_wait: float) -> Report:
    """A report that has only the verdict and its figures, for the time from `start`, the end of start-up."""
    run = now.since(start)
    seconds = max(run.seconds, 0.0)
    waited = min(max(run.waited, 0.0), seconds)
    share, rate = (waited / seconds, run.elements / seconds) if seconds else (0.0, 0.0)
    trainer_rate = run.elements / (seconds - waited) if seconds > waited and run.elements else None
    report = Report(
        pipeline, "", None, share, unit, run.elements, seconds, rate, trainer_rate, start.seconds, first_wait
    )
    if not is_long_enough(run):
        verdict = (
            f"Too short to judge: after start-up there were {run.elements:,} {unit} in {duration(seconds)}. "
            f"It takes at least {_FEWEST_ELEMENTS} and {_FEWEST_SECONDS} s, and a few seconds are better."
        )
        return dataclasses.replace(report, verdict=verdict)
    if share >= _INPUT_BOUND:
        could = f" and could take {number(trainer_rate)}" if trainer_rate and share < 0.99 else ""
        verdict = f"Input-bound: the trainer waited {share:.0%} of the time. It got {number(rate)} {unit}/s{could}."
    else:
        verdict = (
            f"Input is fine, the step is the slow part: the trainer waited {share:.1%} of the time, at "
            f"{number(rate)} {unit}/s. Only a step under {duration((seconds - waited) / run.elements)} gives more."
        )
    return dataclasses.replace(report, verdict=verdict, input_bound=share >= _INPUT_BOUND)


def waits(stopwatch: Stopwatch) -> list[Span]:
    return [
        Span(None, "trainer", start - stopwatch.origin, end - start) for start, end in stopwatch.consumer.waits.copy()
    ]


def gpu_loads(gpus: Gpus, stopwatch: Stopwatch) -> tuple[Gpu, ...]:
    if not gpus.uses and (stopwatch.is_running or perf_counter() < stopwatch.stopped_at + _GPU_MEMORY_SECONDS):
        with gpus.opened() as nvml:
            gpus.poll(nvml)
    return tuple(
        Gpu(index, use.name, use.percent / use.polls / 100, use.memory, use.total_memory)
        for index, use in sorted(gpus.uses.copy().items())
    )
