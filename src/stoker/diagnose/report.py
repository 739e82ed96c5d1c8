"""The report that users get, which shows and saves itself as text, a page, a trace or JSON."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

from stoker.diagnose import page, text, trace
from stoker.diagnose.findings import Findings
from stoker.errors import StokerError

FORMAT, VERSION = "stoker.report", 1


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Findings):
    """Says whether the loop waited for input, where the time went, and what to change. Print it."""

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with every field under its own name."""
        fields: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(self)))
        return {"format": FORMAT, "version": VERSION, **fields}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a page to `.html`, a Perfetto trace to `.trace.json` or `.trace`, data to `.json`, text to `.txt`."""
        content = view_for(path)(self)
        with open(os.path.expanduser(path), "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(content)

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)


def view_for(path: str | os.PathLike[str]) -> Callable[[Report], str]:
    """The function that writes a report in the format that the path's extension names."""
    name = os.fspath(path).lower()
    if name.endswith((".html", ".htm")):
        return page.render
    if name.endswith((".trace.json", ".trace")):
        return lambda report: json.dumps(trace.events(report))
    if name.endswith(".json"):
        return lambda report: json.dumps(report.to_dict(), indent=1)
    if name.endswith(".txt"):
        return lambda report: f"{report}\n"
    raise StokerError(
        f"{os.fspath(path)}: a report cannot be saved under this extension. End the name with .html for a page, "
        ".json for data, .trace.json for Perfetto, or .txt."
    )
