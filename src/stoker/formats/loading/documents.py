"""Text, JSON documents, and the integers that archives hold as text."""

from __future__ import annotations

import json
from typing import Any

from stoker.errors import DataError
from stoker.formats.loading.limits import NESTING, damaged

_TOO_DEEP = f"its arrays and objects nest deeper than the limit of {NESTING}."


def decode_lines(data: bytes, name: str) -> str:
    """As Python reads a text file: every line ends in a line feed alone."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise damaged(
            name,
            f"it is not {error.encoding} text ({error.reason}). Save it as UTF-8, or name its encoding in a loader, "
            'as in stoker.register_loader(".txt", lambda file: file.read().decode("cp1252")).',
            len(data) - len(error.object) + error.start,  # The codec may have taken off a byte-order mark.
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_json(data: bytes, name: str) -> Any:
    text = decode_lines(data, name)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        advice = " For one value on each line, use stoker.read_jsonl." if error.msg == "Extra data" else ""
        where = f"{name}, line {error.lineno}, column {error.colno}"
        raise DataError(f"{where}: it is not valid JSON ({error.msg}).{advice}", name, line=error.lineno) from None
    except RecursionError:
        raise damaged(name, _TOO_DEEP) from None
    if text.count("[") + text.count("{") > NESTING and _too_deep(value):
        raise damaged(name, _TOO_DEEP)
    return value


def _too_deep(value: Any) -> bool:
    """Where the parser runs out of stack depends on its caller. A fixed limit refuses the same files everywhere."""
    level: list[Any] = [[value]]
    for _ in range(NESTING + 1):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if type(inner) is list or type(inner) is dict
        ]
    return bool(level)


def decode_integer(data: bytes, name: str) -> int:
    try:
        return int(data)
    except ValueError:
        raise damaged(
            name,
            f"its extension stands for a whole number, but it holds {data[:40]!r}. "
            f'To read it another way, call stoker.register_loader(".{name.rpartition(".")[2]}", fn).',
        ) from None
