"""Reads the cells of a delimited file one at a time, and tells the type of a column from its cells."""

from __future__ import annotations

import datetime
import decimal
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.formats.text.kinds import BOOL, FLOAT, INT, TEXT, mostly

NULLS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N"})
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}

_NANS = frozenset({"nan", "+nan", "-nan"})
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_SPACERS = " \u00a0\u202f'\u2019"
_MINUS = "\u2212"
_CODE = re.compile(r"0\d+")
_SHAPES = bytes.maketrans(b"0123456789\1", b"11111111110")
_INTEGER_DIGITS = 18  # so many always fit in 64 bits
_LONGEST_NUMBER = 400
_NANOSECONDS = {"D": 86400 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}


class Marks(NamedTuple):
    """How a file writes numbers. With no `decimal`, it has not shown which mark it uses."""

    decimal: str | None = None
    lean: str = "."  # then a number such as 1.234 is read with this mark, unless it is ""


def _notation(point: str, thousands: str) -> tuple[re.Pattern[str], dict[int, Any]]:
    groups = "|".join(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+" for mark in (thousands, _SPACERS))
    pattern = rf"[+{_MINUS}-]?(?:(?:\d+|{groups})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][+-]?\d+)?"
    return re.compile(pattern, re.ASCII), str.maketrans(point + _MINUS, ".-", thousands + _SPACERS)


_NOTATIONS = {".": _notation(".", ","), ",": _notation(",", ".")}
_ANY_NUMBER = re.compile("|".join(pattern.pattern for pattern, _ in _NOTATIONS.values()), re.ASCII)
_SHORT_NUMBER = re.compile(r"-?\d{1,20}+(?:\.\d{1,20}+)?", re.ASCII)


def readings(cell: str) -> dict[str, str]:
    """The cell as Python would write the number, for each decimal mark with which it is one."""
    if len(cell) > _LONGEST_NUMBER:
        return {}
    return {mark: cell.translate(plain) for mark, (pattern, plain) in _NOTATIONS.items() if pattern.fullmatch(cell)}


def is_number(cell: str) -> bool:
    return len(cell) <= _LONGEST_NUMBER and _ANY_NUMBER.fullmatch(cell) is not None


def _number(cell: str, marks: Marks) -> str | None:
    if _SHORT_NUMBER.fullmatch(cell) and (marks.decimal == "." or "." not in cell):
        return cell
    if marks.decimal:
        pattern, plain = _NOTATIONS[marks.decimal]
        return cell.translate(plain) if len(cell) <= _LONGEST_NUMBER and pattern.fullmatch(cell) else None
    found = readings(cell)
    if len(set(found.values())) > 1:
        return found[marks.lean] if marks.lean in cell and marks.lean else None
    return next(iter(found.values()), None)


def converter(kind: np.dtype[Any], marks: Marks) -> Callable[[str], Any]:
    """Takes a stripped cell. Gives None for a null, and raises ValueError for what is not of this type."""
    if kind.kind == "b":
        return _boolean
    if kind.kind == "M":
        return functools.partial(_time, kind)
    if kind.kind == "f":
        return functools.partial(_float, marks)
    return functools.partial(_integer, marks, int(np.iinfo(kind).min), int(np.iinfo(kind).max))


def _null(cell: str) -> None:
    if cell not in NULLS and cell.lower() not in _NANS:
        raise ValueError(cell)


def _boolean(cell: str) -> Any:
    return BOOLEANS[cell.lower()] if cell.lower() in BOOLEANS else _null(cell)


def _float(marks: Marks, cell: str) -> Any:
    if number := _number(cell, marks):
        return float(number)
    return float(cell) if cell.lower() in _NANS or _INFINITY.fullmatch(cell) else _null(cell)


def _integer(marks: Marks, least: int, most: int, cell: str) -> Any:
    if not (number := _number(cell, marks)):
        return _null(cell)
    try:
        value = int(number) if number.isdigit() else decimal.Decimal(number)
    except decimal.InvalidOperation:
        raise ValueError(cell) from None
    if not least <= value <= most or value != int(value):
        raise ValueError(cell)
    return int(value)


def _time(kind: np.dtype[Any], cell: str) -> Any:
    """ISO 8601 only, as a count of the type's units. A time with a zone becomes UTC."""
    if cell in NULLS:
        return None
    moment = datetime.datetime.fromisoformat(cell)
    micros = np.datetime64(moment.replace(tzinfo=None), "us") - np.timedelta64(moment.utcoffset() or 0, "us")
    fraction = re.search(r"[.,]\d{6}(\d+)", cell)
    nanos = micros.astype(np.int64).item() * 1000 + int(fraction[1][:3].ljust(3, "0") if fraction else 0)
    count, rest = divmod(nanos, _NANOSECONDS[np.datetime_data(kind)[0]])
    if rest or abs(count) >= 1 << 63:
        raise ValueError(cell)
    return count


def shapes_of(cells: Sequence[str], nulls: Collection[str]) -> Counter[str]:
    """Counts cells by their form, with every digit but a leading zero made 1. Numbers have few forms."""
    kept = [cell for cell in cells if cell not in nulls] if nulls else cells
    text = ("\0" + "\0".join(kept)).encode(errors="replace").replace(b"\x000", b"\0\1").replace(b"\0-0", b"\0-\1")
    shapes: Counter[str] = Counter()
    for shape, count in Counter(text.translate(_SHAPES).decode().split("\0")).items():
        if (shape := shape.strip()) not in NULLS:
            shapes[shape] += count
    return shapes


class Tally:
    """What the sampled cells of one column look like."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.plain = True  # Arrow can read them all

    def add(self, cells: Sequence[str], marks: Marks, nulls: Collection[str]) -> None:
        for shape, count in shapes_of(cells, nulls).items():
            number = _number(shape, marks) or next(iter(readings(shape).values()), None)
            if number is None:
                form = "bool" if shape.lower() in BOOLEANS else "nan" if shape.lower() in _NANS else "text"
                form = "float" if _INFINITY.fullmatch(shape) else form
            elif not number.lstrip("+-").isdigit():
                form = "float"
            elif _CODE.fullmatch(shape) or (len(number) > _INTEGER_DIGITS and _overflows(cells, marks)):
                form = "code"
            else:
                form = "int"
            self.counts[form] += count
            self.plain &= number is None or number == shape.replace(marks.decimal or ".", ".")

    def kind(self) -> np.dtype[Any] | None:
        """None if it has shown no value."""
        counts = self.counts
        total, numbers = counts.total() - counts["nan"], counts["int"] + counts["float"] + counts["code"]
        if not total:
            return FLOAT if counts["nan"] else None
        if mostly(counts["bool"], total - counts["bool"]):
            return BOOL
        if not mostly(numbers, total - numbers):
            return TEXT
        return FLOAT if counts["float"] else TEXT if counts["code"] else INT


def _overflows(cells: Sequence[str], marks: Marks) -> bool:
    numbers = (_number(cell.strip(), marks) for cell in cells if len(cell) > _INTEGER_DIGITS)
    return any(n and n.lstrip("+-").isdigit() and not -(1 << 63) <= int(n) < 1 << 63 for n in numbers)
