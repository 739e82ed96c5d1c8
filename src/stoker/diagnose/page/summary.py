"""The top of a report: the verdict, its figures, the advice and the lines to look at."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath
from xml.etree.ElementTree import Element

from stoker.diagnose.findings import Advice, Findings, Line
from stoker.diagnose.page.markup import bar, el, percent, section
from stoker.runtime.memory import format_size
from stoker.words import duration, number

STATES = {
    True: ("bound", "Input-bound"),
    False: ("fine", "Input keeps up"),
    None: ("unknown", "Too short to judge"),
}


def headline(report: Findings) -> str:
    return STATES[report.input_bound][1]


def verdict(report: Findings) -> Element:
    state, _ = STATES[report.input_bound]
    first, stop, rest = report.verdict.partition(". ")
    return el(
        f"header.{state}",
        el("p.brand.quiet", "Stoker report"),
        el("h1", first + stop, el("span", rest)),
        _bottleneck(report),
        None if report.input_bound is None else _waiting(report),
        el("dl.figures", *_figures(report)),
    )


def _bottleneck(report: Findings) -> Element | None:
    if (stage := report.bottleneck) is None:
        return None
    return el(
        "p.culprit", "The bottleneck is ", el("code", stage.name), stage.placement and f" on {stage.placement}", "."
    )


def _waiting(report: Findings) -> Element:
    share = report.wait_fraction
    return el(
        "div.waiting",
        bar(share),
        el("span", el("b", percent(share)), " waiting for input"),
        el("span", el("b", percent(1 - share)), " in the step"),
    )


def _figures(report: Findings) -> Iterator[Element]:
    def figure(name: str, value: str, unit: str, detail: str) -> Element:
        return el("div", el("dt.quiet", name), el("dd", el("b", value), f" {unit}"), el("dd.quiet", detail))

    unit = f"{report.unit}/s"
    if report.elements:
        yield figure("Rate", number(report.rate), unit, f"{report.elements:,} in {duration(report.seconds)}")
    if report.trainer_rate is not None and report.input_bound is not None:
        yield figure("The trainer could take", number(report.trainer_rate), unit, "if it never waited")
    if report.startup_seconds:
        first = f"{duration(report.first_wait_seconds)} to first element"
        yield figure("Start-up, not counted", duration(report.startup_seconds), "", first)
    if report.busy_cores and report.elements:
        yield figure("Cores busy", f"{report.busy_cores:.1f}", f"of {report.cores}", "workers included")
    if report.memory_budget:
        yield figure(
            "Peak memory", format_size(report.peak_memory), "", f"of a budget of {format_size(report.memory_budget)}"
        )
    for gpu in report.gpus:
        memory = f"{gpu.name}, {format_size(gpu.memory)} of {format_size(gpu.total_memory)}"
        yield figure(f"GPU {gpu.index}", percent(gpu.utilization), "busy", memory)


def advice(report: Findings) -> Element | None:
    if not report.advice:
        return None
    hint = "Each rate is predicted for that change alone." if len(report.advice) > 1 else None
    return section("What to change", hint, el("ol.advice", *(_advice(report, item) for item in report.advice)))


def _advice(report: Findings, item: Advice) -> Element:
    rates = f"{number(report.rate)} → {number(item.predicted_rate)} {report.unit}/s"
    return el(
        "li",
        el("div.fix", el("p", item.text), el("div.snippet", el("pre", el("code", item.code))) if item.code else None),
        el(
            "p.gain",
            el("b", f"{item.gain:,.1f}\N{MULTIPLICATION SIGN}"),
            el("span.quiet", " predicted"),
            el("span", f" {rates}"),
        ),
    )


def lines(report: Findings) -> Element | None:
    stage = report.bottleneck
    if stage is None or not stage.lines:
        return None
    hint = el("span", "The share of ", el("code", stage.name), "'s samples that had each line on the stack.")
    return section("Where the time goes", hint, el("ol.lines", *map(_line, stage.lines)))


def _line(line: Line) -> Element:
    frame = line.frame
    place = f"{PurePath(frame.path).name}:{frame.line} in {frame.function}"
    return el(
        "li",
        el("b", percent(line.share)),
        bar(line.share),
        el("code", f" {frame.source.strip() or frame.function} "),
        el("span.quiet", place, title=f"{frame.path}:{frame.line}"),
    )


def notes(report: Findings) -> Element | None:
    return section("Notes", None, el("ul.notes", *(el("li", note) for note in report.notes))) if report.notes else None
