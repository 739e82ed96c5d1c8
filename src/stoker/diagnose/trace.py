"""A report's timeline as a trace in Chrome's JSON format, which Perfetto opens."""

from __future__ import annotations

from typing import Any

from stoker.diagnose.findings import Findings, Span, spans_by_thread
from stoker.words import printable

LOOP, PIPELINE = 1, 2  # The format groups tracks by "process".


def events(report: Findings) -> dict[str, Any]:
    """One track of the loop's waits, and one for each thread or worker, with a slice for each chunk."""
    summary = {"verdict": printable(report.verdict), "pipeline": printable(report.pipeline)}
    found = [_name("process_name", LOOP, 0, "Training loop"), _name("process_name", PIPELINE, 0, "Input pipeline")]
    began = min((_micros(span.start) for span in report.timeline), default=0)
    found.append({"ph": "i", "s": "g", "name": "report", "pid": LOOP, "tid": 0, "ts": began, "args": summary})

    threads = spans_by_thread(report)
    for tid, (thread, spans) in enumerate(threads.items(), PIPELINE + 1):  # A tid equal to a pid is a main thread.
        pid = LOOP if spans[0].stage is None else PIPELINE
        found.append(_name("thread_name", pid, tid, printable(thread)))
        end = began
        for span in spans:
            # Slices on a track must not overlap even by a rounding error, so both ends are whole and in order.
            start = max(_micros(span.start), end)
            end = max(_micros(span.start + span.seconds), start)
            found.append({"ph": "X", "pid": pid, "tid": tid, "ts": start, "dur": end - start, **_about(report, span)})
    return {"traceEvents": found, "displayTimeUnit": "ms", "otherData": summary}


def _about(report: Findings, span: Span) -> dict[str, Any]:
    if span.stage is None:
        return {"name": "waiting for input", "cat": "wait"}
    stage = report.stages[span.stage]
    return {
        "name": printable(stage.name),
        "cat": "bottleneck" if stage == report.bottleneck else "stage",
        "args": {"stage": stage.id, "rows": span.rows, "placement": printable(stage.placement)},
    }


def _name(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def _micros(seconds: float) -> int:
    return round(seconds * 1e6)
