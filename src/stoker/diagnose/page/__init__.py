"""A report as HTML: a page that needs nothing but itself, and a fragment for notebooks."""

from __future__ import annotations

import base64
import hashlib
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from stoker.diagnose.findings import Findings
from stoker.diagnose.page import flame, picture, summary, table, timeline
from stoker.diagnose.page.markup import Child, el, verbatim


def render(report: Findings) -> str:
    script = _assets("tips.js", "stages.js", "timeline.js", "flame.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"
    head = el(
        "head",
        el("meta", charset="utf-8"),
        el("meta", http_equiv="Content-Security-Policy", content=policy),
        el("meta", name="viewport", content="width=device-width, initial-scale=1"),
        el("title", f"Stoker: {summary.headline(report)}"),
        el("link", rel="icon", href="data:,"),  # or a browser asks the server for one
        verbatim("style", _assets("report.css", "page.css")),
    )
    charts = (timeline.chart(report), flame.chart(report))
    body = el("body", el("main", _report(report, *charts)), verbatim("script", script, type="module"))
    return f"<!doctype html>\n{_html(el('html', head, body, lang='en'))}\n"


def fragment(report: Findings) -> str:
    """Has no script and no ids, and takes its colours from the text around it."""
    more = el("p.quiet.more", el("code", 'report.save("report.html")'), " adds a timeline and a flame graph.")
    return _html(el("div", verbatim("style", _assets("report.css")), _report(report, more if report.stages else None)))


def _report(report: Findings, *more: Child) -> Element:
    root = el(
        "div",
        summary.verdict(report),
        summary.advice(report),
        summary.lines(report),
        summary.notes(report),
        picture.pipeline(report),
        table.stages(report),
        *more,
    )
    root.set("class", "stoker-report tex2jax_ignore mathjax_ignore")  # Notebooks would typeset a name with $ in it.
    return root


def _assets(*names: str) -> str:
    return "\n".join(files(__name__).joinpath(name).read_text(encoding="utf-8") for name in names)


def _html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
