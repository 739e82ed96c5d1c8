"""The table of stages. A column in which every stage has nothing is left out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from stoker.diagnose.findings import Findings, Stage
from stoker.diagnose.page.markup import el, percent, section, swatch
from stoker.runtime.memory import format_size
from stoker.words import duration, number

SLIGHT = 0.02  # of the longest time. A shorter one is greyed, so that those that matter stand out.


class TableColumn(NamedTuple):
    field: str
    title: str
    meaning: str
    write: Callable[[Any], str]
    colour: str = ""  # of its part of the bar, if it is a part of the stage's time


COLUMNS = (
    TableColumn("load", "Busy", "The share of its workers' time that it took", percent),
    TableColumn("rate", "Rows/s", "The rows that it gave each second", number),
    TableColumn(
        "capacity", "Could feed", "The {unit} a second that it could feed the trainer if it were never idle", number
    ),
    TableColumn("seconds", "Own time", "Summed over its threads and workers, after start-up", duration),
    TableColumn("cpu_seconds", "CPU", "Running on a core", duration, "#4c8fe0"),
    TableColumn("storage_seconds", "Storage", "Waiting for storage", duration, "#27a998"),
    TableColumn("gil_seconds", "GIL", "Waiting for the GIL, which is estimated in Python code", duration, "#c979c4"),
    TableColumn("core_seconds", "No core", "Ready to run, and waiting for a free core", duration, "#d9a514"),
    TableColumn("other_seconds", "Other", "Sleeping, or waiting for a socket, a lock or a device", duration, "#8b93a1"),
    TableColumn("bytes", "Gave", "The bytes that it gave, estimated from some of its chunks", format_size),
    TableColumn("storage_bytes", "Fetched", "The bytes that it read from object stores", format_size),
    TableColumn("memory", "Memory", "About the most that its queue and workers hold", format_size),
    TableColumn("failures", "Failures", "How often it raised an error", "{:,}".format),
)


def stages(report: Findings) -> Element | None:
    columns = [column for column in COLUMNS if any(getattr(stage, column.field) for stage in report.stages)]
    if not columns:
        return None
    titles = (
        el(
            "th",
            swatch(column.colour) if column.colour else None,
            column.title,
            scope="col",
            title=column.meaning.format(unit=report.unit),
        )
        for column in columns
    )
    longest = max(stage.seconds for stage in report.stages)
    table = el(
        "table",
        el("thead", el("tr", el("th", "Stage", scope="col"), *titles)),
        el("tbody", *(_row(report, stage, columns, longest) for stage in report.stages)),
    )
    return section(
        "Stages", "Each stage's own cost, also where it is fused with others.", el("div.scroll.table", table)
    )


def _row(report: Findings, stage: Stage, columns: list[TableColumn], longest: float) -> Element:
    name = el(
        "th",
        el("code.name", stage.name, title=stage.name),
        el("span.quiet.placement", f" {stage.placement}", title=stage.why or None),
        scope="row",
        data_value=str(-stage.id),
    )
    cells = []
    for column in columns:
        value = getattr(stage, column.field)
        parts = _parts(stage, longest) if column.field == "seconds" else None
        slight = not value or (column.write is duration and value < SLIGHT * longest)
        shown = column.write(value) if value else "\N{EN DASH}"
        cells.append(el("td.slight" if slight else "td", parts, shown, data_value=str(value or 0)))
    return el("tr.hot" if stage == report.bottleneck else "tr", name, *cells, data_stage=str(stage.id))


def _parts(stage: Stage, longest: float) -> Element:
    shares = ((column.colour, getattr(stage, column.field) / longest) for column in COLUMNS if column.colour)
    parts = (el("span", style=f"width:{share:.1%};background:{colour}") for colour, share in shares if share > 0)
    return el("span.bar.parts", *parts, aria_hidden="true")
