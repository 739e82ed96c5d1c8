"""A report as plain text."""

from __future__ import annotations

from stoker.diagnose.report import Report


def render(report: Report) -> str:
    return report.verdict
