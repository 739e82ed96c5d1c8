"""Shows paths and feature names, which can hold anything, as nothing but text."""

from __future__ import annotations

from collections.abc import Iterable

from rich import box
from rich.table import Table

from stoker.words import printable as printable


def literal(text: str) -> str:
    """A Python string on one line that equals `text`."""
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def new_table(headings: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table
