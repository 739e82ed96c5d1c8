"""Merges the sampled stacks into the boxes of a flame graph, which flame.js lays out."""

from __future__ import annotations

import dataclasses
from xml.etree.ElementTree import Element

from stoker.diagnose.findings import Findings, Frame
from stoker.diagnose.page.markup import data, el, section
from stoker.words import printable


@dataclasses.dataclass
class CallTree:
    count: int = 0
    callees: dict[Frame | None, CallTree] = dataclasses.field(default_factory=dict)


def chart(report: Findings) -> Element:
    labels, boxes = _boxes(report)
    if not boxes:
        return section("Flame graph", None, el("p.empty.quiet", "No stacks were sampled."))
    keys = (el("li", el("span.swatch.own"), "your code"), el("li", el("span.swatch.other"), "Python and packages"))
    plot = el(
        "div.plot",
        tabindex="0",
        role="application",
        aria_label="Flame graph. Arrow keys move between calls, Enter zooms in, and Escape shows everything.",
    )
    return section(
        "Flame graph",
        "Width is the share of samples, and calls go downwards. Click to zoom, or use the arrow keys and Enter.",
        el(
            "div.flame.panel",
            el("div.tools", el("ul.legend", *keys), el("button", "Reset")),
            el("div.stacks", plot),
            el("noscript", "The flame graph needs JavaScript."),
            data({"labels": labels, "boxes": boxes}),
        ),
    )


def _boxes(report: Findings) -> tuple[list[dict[str, str]], list[tuple[int, int, int]]]:
    """Each box is its parent's index or -1, its label's index and its samples. Parents come first, then the widest.

    The list is flat and is made without recursion, because a stack can be as deep as Python allows.
    """
    labels: list[dict[str, str]] = []
    known: dict[Frame | None, int] = {}
    boxes: list[tuple[int, int, int]] = []
    for stage in sorted(report.stages, key=lambda stage: -sum(stack.count for stack in stage.stacks)):
        root = CallTree()
        for stack in stage.stacks:
            call = root
            call.count += stack.count
            for frame in stack.frames or (None,):
                call = call.callees.setdefault(frame, CallTree())
                call.count += stack.count
        if not root.count:
            continue
        labels.append(
            {"kind": "stage", "name": printable(stage.name), "source": "", "place": printable(stage.placement)}
        )
        pending = [(-1, len(labels) - 1, root)]
        while pending:
            parent, label, call = pending.pop()
            boxes.append((parent, label, call.count))
            for frame, callee in sorted(call.callees.items(), key=lambda item: item[1].count if item[0] else 0):
                if frame not in known:
                    known[frame] = len(labels)
                    labels.append(_label(frame))
                pending.append((len(boxes) - 1, known[frame], callee))
    return labels, boxes


def _label(frame: Frame | None) -> dict[str, str]:
    if frame is None:
        return {
            "kind": "unseen",
            "name": "no line seen",
            "source": "",
            "place": "The sample came after the call ended.",
        }
    return {
        "kind": "own" if frame.own else "other",
        "name": printable(f"{frame.function}:{frame.line}"),
        "source": printable(frame.source.strip()),
        "place": printable(f"{frame.path}:{frame.line}"),
    }
