"""The timeline's frame and data. timeline.js draws it, since it can hold 100,000 spans."""

from __future__ import annotations

import itertools
from xml.etree.ElementTree import Element

from stoker.diagnose.findings import Findings, Span, spans_by_thread
from stoker.diagnose.page.markup import data, el, section, swatch
from stoker.words import printable

# Each shows on white and on black. Orange and red are kept for the bottleneck and for waiting.
COLOURS = ("#4c8fe0", "#27a998", "#9a7be0", "#7fae3c", "#3db4d8", "#c979c4", "#7688a6", "#b5a642")
HOT, WAIT = "#f07818", "#e5484d"


def chart(report: Findings) -> Element:
    if not report.timeline:
        return section("Timeline", None, el("p.empty.quiet", "Nothing was recorded for the timeline."))
    ids = sorted({span.stage for span in report.timeline if span.stage is not None})
    colours = itertools.cycle(COLOURS)
    stages = (report.stages[id] for id in ids)
    kinds = [("waiting for input", WAIT)]
    kinds += [(printable(stage.name), HOT if stage == report.bottleneck else next(colours)) for stage in stages]
    places = {id: place for place, id in enumerate([None, *ids])}

    def kind(span: Span) -> int:
        return places[span.stage]

    threads = spans_by_thread(report)
    names = sorted(threads, key=lambda name: (min(map(kind, threads[name])), name))
    tracks = [
        {
            "name": printable(name),
            "spans": [(round(span.start, 7), round(span.seconds, 7), kind(span), span.rows) for span in threads[name]],
        }
        for name in names
    ]
    keys = (el("li", swatch(colour), name) for name, colour in kinds)
    plot = el(
        "div.plot",
        el("canvas"),
        el("div.cursor", hidden=""),
        tabindex="0",
        role="application",
        aria_label="Timeline. Arrow keys move between spans, plus and minus zoom, and Escape shows everything.",
    )
    return section(
        "Timeline",
        "The latest stretch of the run. Drag or Ctrl-scroll to zoom, Shift-scroll to move. Keys: arrows, + and -.",
        el(
            "div.timeline.panel",
            el(
                "div.tools",
                el("ul.legend", *keys),
                el("button", "\N{MINUS SIGN}", data_zoom="2", aria_label="Zoom out"),
                el("button", "+", data_zoom="0.5", aria_label="Zoom in"),
                el("button", "Reset", data_zoom="Infinity"),
            ),
            el(
                "div.tracks",
                el("div.axis.quiet", aria_hidden="true"),
                el("ol.threads", *(el("li", name, title=name) for name in names)),
                plot,
            ),
            el("noscript", "The timeline needs JavaScript."),
            data({"kinds": kinds, "tracks": tracks}),
        ),
    )
