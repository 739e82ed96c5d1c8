"""The pipeline as a picture: cards on a grid, over one drawing of the edges.

A card's place is a step along the flow and a branch across it. The style sheet turns the flow to the right where that
fits and downwards where it does not, so no text is measured and no script is needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from stoker.diagnose.findings import Findings, Stage
from stoker.diagnose.page.markup import Child, bar, el, percent, section
from stoker.words import duration, number

MARGIN = 0.1  # of a step, on each side of its card, as in report.css
LENGTHS = (4, 6, 8, 10)  # report.css has a width from which each of these many steps fit side by side


class Cell(NamedTuple):
    step: int
    branch: int


def pipeline(report: Findings) -> Element:
    written = el("pre.written", el("code", report.pipeline))
    if not report.stages:
        return section("Pipeline", "Only the loop was timed, so there are no stages to show.", written)
    inputs = [stage.inputs for stage in report.stages] + [(len(report.stages) - 1,)]  # The loop comes last.
    places = _places(inputs)
    steps, branches = places[-1].step + 1, max(place.branch for place in places) + 1
    fits = "".join(f".within-{length}" for length in LENGTHS if steps <= length)
    grid = el(
        f"div.graph{fits}",
        _edges(inputs, places, steps, branches),
        *_fused(report, places),
        *(_card(report, stage, places[stage.id]) for stage in report.stages),
        _loop(report, places[-1]),
        style=f"--steps:{steps};--branches:{branches}",
    )
    hint = "Each bar shows how busy that stage's workers were."
    return section("Pipeline", hint, el("div.scroll.picture", grid), written)


def _places(inputs: list[tuple[int, ...]]) -> list[Cell]:
    """Puts each stage just before its earliest reader. A first input stays in its reader's branch; others open one."""
    before = [0] * len(inputs)
    for reader in reversed(range(len(inputs))):
        for source in inputs[reader]:
            before[source] = max(before[source], before[reader] + 1)

    branches: dict[int, int] = {}
    branch = 0
    pending = list(range(len(inputs)))  # The loop is taken first, and at the end any stage that nothing reads.
    while pending:
        node = pending.pop()
        if node not in branches:
            branches[node] = branch
            unplaced = [source for source in inputs[node] if source not in branches]
            pending += reversed(unplaced)
            branch += not unplaced
    last = max(before)
    return [Cell(last - before[node], branches[node]) for node in range(len(inputs))]


def _edges(inputs: list[tuple[int, ...]], places: list[Cell], steps: int, branches: int) -> Element:
    def along(step: float) -> str:
        return f"{step / steps:.5f}"

    def across(branch: int) -> str:
        return f"{(branch + 0.5) / branches:.5f}"

    paths = []
    for end, sources in zip(places, inputs, strict=True):
        for start in (places[source] for source in sources):
            leaving = f"M{along(start.step + 1 - MARGIN)} {across(start.branch)}H{along(end.step)}"
            paths.append(el("path", d=f"{leaving}V{across(end.branch)}H{along(end.step + MARGIN)}"))
    return el("svg", *paths, viewBox="0 0 1 1", preserveAspectRatio="none", aria_hidden="true")


def _fused(report: Findings, places: list[Cell]) -> Iterator[Element]:
    """A band behind each run of stages that are one task."""
    ordered = sorted(report.stages, key=lambda stage: (places[stage.id].branch, places[stage.id].step))
    for _, members in itertools.groupby(ordered, lambda stage: (places[stage.id].branch, stage.group)):
        first, *rest = (places[stage.id] for stage in members)
        if rest:
            yield el("div.fused", el("span.quiet", "fused"), style=_at(first, rest[-1].step - first.step + 1))


def _card(report: Findings, stage: Stage, place: Cell) -> Element:
    hot = stage == report.bottleneck
    details = [
        stage.name,
        f"{stage.rows:,} rows in {duration(stage.seconds)} of its own time",
        "" if stage.capacity is None else f"Could feed {number(stage.capacity)} {report.unit}/s",
        ": ".join(filter(None, (stage.placement, stage.why))),
    ]
    return el(
        "div.card" + ".hot" * hot + ".reads" * bool(stage.inputs),
        el("span.flag", "bottleneck") if hot else None,
        el("code.name", *_breakable(stage.name)),
        el("span.quiet.placement", stage.placement),
        el("span.load", bar(stage.load), percent(stage.load)) if stage.seconds else None,
        title="\n".join(filter(None, details)),
        style=_at(place),
        data_stage=str(stage.id),
    )


def _breakable(name: str) -> tuple[Child, ...]:
    """Lets `map(augment)` wrap after its bracket rather than within a word."""
    operator, bracket, rest = name.partition("(")
    return operator + bracket, el("wbr"), rest


def _loop(report: Findings, place: Cell) -> Element:
    if report.input_bound is None:
        return el("div.card.reads.loop", el("b.name", "Trainer"), style=_at(place))
    return el(
        "div.card.reads.loop",
        el("b.name", "Trainer"),
        el("span.quiet.placement", "time spent waiting"),
        el("span.load", bar(report.wait_fraction), percent(report.wait_fraction)),
        style=_at(place),
    )


def _at(place: Cell, length: int = 1) -> str:
    return f"--step:{place.step};--branch:{place.branch};--length:{length}"
