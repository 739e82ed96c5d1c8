"""A report as plain text: the answer first, then the figures."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator

from stoker.diagnose.findings import Findings, Stage
from stoker.runtime.memory import format_size
from stoker.words import duration, number, printable, singular

_WIDTH, _WIDEST_NAME = 100, 44
_MOST_LINES, _LEAST_SHARE, _LEAST_UNSEEN = 4, 0.1, 0.3
_FEWEST_UNSEEN = 3
_LEAST_LOAD = 0.005
_HEADINGS = ("stage", "runs on", "rows/s", "busy", "CPU", "storage", "GIL", "bytes/s", "memory")


def render(report: Findings) -> str:
    parts = [
        [*_wrapped(report.verdict), *_bottleneck(report)],
        list(_advice(report)),
        list(_table(report)),
        [line for text in (*report.notes, *_totals(report)) for line in _wrapped(text)],
    ]
    return "\n\n".join("\n".join(map(printable, part)) for part in parts if part)


def _wrapped(text: str, first: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _bottleneck(report: Findings) -> Iterator[str]:
    if (stage := report.bottleneck) is None:
        return
    ways = {
        "computing": stage.cpu_seconds,
        "waiting for storage": stage.storage_seconds,
        "waiting for the GIL": stage.gil_seconds,
        "waiting for a core": stage.core_seconds,
        "waiting": stage.other_seconds,
    }
    most = max(ways, key=ways.__getitem__)
    cost = f"{duration(stage.seconds / report.elements)} {singular(report.unit)}"
    share = f", {ways[most] / stage.seconds:.0%} of it {most}" if stage.seconds else ""
    yield from _wrapped(f"Bottleneck: {stage.name} on {stage.placement}. It takes {cost}{share}.")
    for line in stage.lines[:_MOST_LINES]:
        if line.share >= _LEAST_SHARE:
            frame = line.frame
            where = f"{os.path.basename(frame.path)}:{frame.line} in {frame.function}"
            yield f"  {line.share:4.0%}  {where}" + (f": {frame.source}" if frame.source else "")
    unseen = sum(stack.count for stack in stage.stacks if not stack.frames)
    if unseen >= _FEWEST_UNSEEN and (blind := unseen / sum(stack.count for stack in stage.stacks)) >= _LEAST_UNSEEN:
        yield f"  {blind:4.0%}  code that often lets go of the GIL, whose line can be seen only in a worker process"


def _advice(report: Findings) -> Iterator[str]:
    for place, advice in enumerate(report.advice, 1):
        gives = f"About {number(advice.predicted_rate)} {report.unit}/s ({advice.gain:.1f}x)."
        yield from _wrapped(f"{gives} {advice.text}", f"{place}. ")
        yield f"       {advice.code}"


def _table(report: Findings) -> Iterator[str]:
    if report.input_bound is None or not report.memory_budget:
        return
    # What only cuts a stream up, at no cost, would be noise.
    shown = [s for s in report.stages if s.rows and (s.load >= _LEAST_LOAD or not _is_plumbing(s))]
    rows = [_HEADINGS, *(_row(stage, report.seconds) for stage in shown)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADINGS))]
    for row in rows:
        yield "  ".join(
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )


def _is_plumbing(stage: Stage) -> bool:
    return stage.name.endswith((": group", ": hand over")) or "): find " in stage.name


def _row(stage: Stage, seconds: float) -> tuple[str, ...]:
    name = printable(stage.name)
    times = (stage.cpu_seconds, stage.storage_seconds, stage.gil_seconds)
    return (
        name if len(name) <= _WIDEST_NAME else f"{name[: _WIDEST_NAME - 3]}...",
        stage.placement,
        number(stage.rate),
        f"{stage.load:.0%}",
        *(f"{time:.2f} s" if time >= 0.005 else "-" for time in times),
        format_size(stage.bytes / seconds),
        format_size(stage.memory) if stage.memory else "-",
    )


def _totals(report: Findings) -> Iterator[str]:
    if report.startup_seconds:
        first = f"{duration(report.first_wait_seconds)} of it before the first {singular(report.unit).split()[1]}"
        yield f"Start-up took {duration(report.startup_seconds)}, {first}, and is left out."
    if report.input_bound is not None:
        memory = f"{format_size(report.peak_memory)} of a budget of {format_size(report.memory_budget)}"
        cores = f", on {report.busy_cores:.1f} of {report.cores} cores, in {memory}" if report.memory_budget else ""
        yield f"Measured over {report.elements:,} {report.unit} in {duration(report.seconds)}{cores}."
    for gpu in report.gpus:
        memory = f"{format_size(gpu.memory)} of {format_size(gpu.total_memory)}"
        yield f"GPU {gpu.index} ({gpu.name}) was busy {gpu.utilization:.0%} of the time, with {memory} in use."
