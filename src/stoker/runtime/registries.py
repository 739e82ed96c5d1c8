"""Tables that the user fills for the whole process, such as that of file loaders. Each worker gets a copy."""

from __future__ import annotations

from typing import Any

_tables: dict[str, dict[Any, Any]] = {}


def named(name: str) -> dict[Any, Any]:
    return _tables.setdefault(name, {})


def copied() -> dict[str, dict[Any, Any]]:
    return {name: table.copy() for name, table in _tables.items() if table}


def adopt(tables: dict[str, dict[Any, Any]]) -> None:
    for name in {*_tables, *tables}:
        named(name).clear()
        named(name).update(tables.get(name, {}))
