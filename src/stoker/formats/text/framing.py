"""Finds where the rows of some text begin and end. A row is a line, or several if a quoted cell spans them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stoker.runtime.ragged import Array, RaggedArray, offsets_of, trusted

LINE_BYTES = 64 << 20
QUOTED_BYTES = 16 << 20  # of a row that spans lines; an unclosed quote makes the reader look this far ahead
_WINDOW_BYTES = 512 << 10
_BROKEN, _UNFINISHED = -1, -2
_LF, _CR, _QUOTE = b'\n\r"'

BAD_QUOTE = (
    f"a quoted cell is not closed within {QUOTED_BYTES >> 20} MiB, or has text after its closing quote. "
    "Double the quotes within a cell, or pass quoted=False if quotes in this file are plain text."
)
TOO_LONG = f"it is longer than the limit of {LINE_BYTES >> 20} MiB. Check that the file has one row on each line."


class Syntax(NamedTuple):
    """How a format makes rows of lines."""

    skips_blank: bool = False
    delimiter: str = ""
    quoted: bool = False
    padded: bool = False  # spaces after a delimiter are no part of the cell

    def cells(self, row: str) -> list[str]:
        """The row must have passed `frame`."""
        if self.quoted and '"' in row:
            found = _patterns(self).cell.findall(row + self.delimiter)
            return [plain or inner.replace('""', '"') + spaces for inner, spaces, plain in found]
        cells = row.split(self.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self.padded else cells


class Frames(NamedTuple):
    """The whole rows at the start of some text. Lines count from 0."""

    starts: Array
    stops: Array  # without the line end
    lines: Array
    faults: dict[int, str]  # by row
    used_bytes: int
    used_lines: int

    def packed(self, data: bytes | memoryview) -> RaggedArray:
        """The bytes of each of its rows, of which it has some, and then one line feed."""
        starts, stops, codes = self.starts, self.stops, np.frombuffer(data, np.uint8)
        offsets, gaps = offsets_of(stops + 1 - starts), np.append(starts[1:] - stops[:-1] - 1, 0)
        values = np.empty(stops[-1] + 1 - starts[0], np.uint8)
        values[:-1] = codes[starts[0] : stops[-1]]
        values[stops - starts[0]] = _LF
        if gaps.any():
            runs = np.column_stack([np.diff(offsets), gaps]).ravel()
            values = values[np.tile([True, False], len(starts)).repeat(runs)]
        return trusted(values, offsets)


class _Patterns(NamedTuple):
    cell: re.Pattern[str]
    row: re.Pattern[bytes]
    unfinished_row: re.Pattern[bytes]  # it runs to the end of the text inside quotes
    blank: re.Pattern[bytes]


@functools.cache
def _patterns(syntax: Syntax) -> _Patterns:
    delimiter, pad = re.escape(syntax.delimiter), " *+" * syntax.padded
    inner, spaces, plain = '[^"]*+(?:""[^"]*+)*+', " *+" * (syntax.delimiter != " "), rf'(?!")[^{delimiter}\r\n]*+'
    cell = f'{pad}(?:"{inner}"{spaces}|{plain})'
    # A lone "" is how writers spell the empty cell of a table with one column.
    empty_cells = f'|(?:"")?+(?:{delimiter} *+(?:"")?+)++' * syntax.quoted
    return _Patterns(
        re.compile(f'{pad}(?:"({inner})"({spaces})|({plain})){delimiter}'),
        re.compile(rf"{cell}(?:{delimiter}{cell})*+(?![^\r\n])".encode()),
        re.compile(rf'(?:{cell}{delimiter})*+{pad}"{inner}\Z'.encode()),
        re.compile(rf"[ \t{delimiter}]*+{empty_cells}".encode()),
    )


def unpacked(rows: RaggedArray) -> list[bytes]:
    """Those of `Frames.packed`, without the line feed."""
    data = np.asarray(rows.values).tobytes()
    lines = data.split(b"\n", len(rows))
    return [data[start : stop - 1] for start, stop in pairwise(rows.offsets.tolist())] if lines.pop() else lines


def frame_in_parts(data: bytes, syntax: Syntax, final: bool) -> Iterator[tuple[memoryview, Frames]]:
    """Parts of the text in turn, each with its rows. `frame` takes some 100 bytes for each line that it is given."""
    start, is_last = 0, False
    while not is_last:
        is_last = start + _WINDOW_BYTES >= len(data)
        found = frame(data[start : start + _WINDOW_BYTES], syntax, final and is_last)
        if not found.used_bytes:
            if is_last or (row := _long_row(data, start, syntax, final)) is None:
                return
            found = row
        yield memoryview(data)[start:], found
        start += found.used_bytes


def _long_row(data: bytes, start: int, syntax: Syntax, final: bool) -> Frames | None:
    """The one row at `start`, if it is whole, with no array over its lines."""
    whole = len(data) if final else 1 + max(data.rfind(b"\n", start), data.rfind(b"\r", start, -1))
    if whole <= start:
        return None
    stop = data.find(b"\n", start, whole) % (whole + 1)  # `whole` in place of -1
    stop = data.find(b"\r", start, stop) % (stop + 1)
    faults: dict[int, str] = {}
    if syntax.quoted and data.find(b'"', start, stop) >= 0:
        end = _end_of_row(_patterns(syntax), data, start, stop, whole, final)
        if end == _UNFINISHED:
            return None
        stop, faults = (stop, {0: BAD_QUOTE}) if end == _BROKEN else (end, {})
    if stop - start > LINE_BYTES:
        faults = {0: TOO_LONG}
    feeds, returns, pairs = (data.count(mark, start, stop) for mark in (b"\n", b"\r", b"\r\n"))
    after = min(stop + 1 + data.startswith(b"\r\n", stop), whole)
    count = not (syntax.skips_blank and _patterns(syntax).blank.fullmatch(data, start, stop))
    zeros = np.zeros(int(count), np.int64)
    return Frames(
        zeros, zeros + stop - start, zeros, faults if count else {}, after - start, 1 + feeds + returns - pairs
    )


def frame(data: bytes, syntax: Syntax, final: bool) -> Frames:
    """`final` says that no text follows. Which rows a file has does not depend on how it is cut up."""
    codes = np.frombuffer(data, np.uint8)
    edges, stops = _lines(data, codes, final)
    used = len(stops)
    broken: list[int] = []
    firsts = np.arange(used)
    if used and syntax.quoted and data.find(b'"', 0, edges[-1]) >= 0:
        lasts = _by_parity(codes[: edges[-1]], edges, stops, syntax, final)
        if lasts is None:
            lasts, broken = _by_grammar(data, edges, stops, syntax, final)
        firsts = np.concatenate([[0], lasts + 1])
        firsts, used, stops = firsts[:-1], int(firsts[-1]), stops[lasts]
    starts = edges[firsts]
    if syntax.skips_blank and (blank := _blank_rows(data, codes, starts, stops, syntax)).any():
        starts, stops, firsts = (column[~blank] for column in (starts, stops, firsts))
    faults = dict.fromkeys(np.searchsorted(firsts, broken).tolist(), BAD_QUOTE)
    faults |= dict.fromkeys(np.flatnonzero(stops - starts > LINE_BYTES).tolist(), TOO_LONG)
    return Frames(starts, stops, firsts, faults, int(edges[used]), used)


def _lines(data: bytes, codes: Array, final: bool) -> tuple[Array, Array]:
    """Where each whole line starts, with the end of the last, and where the text of each stops."""
    if b"\r" in data:
        feeds, returns = codes == _LF, codes == _CR
        paired = np.concatenate([[False], returns[:-1] & feeds[1:]])
        returns[:-1] &= ~feeds[1:]
        returns[-1] &= final  # A line feed may yet follow.
        ends = np.flatnonzero(feeds | returns)
        stops = ends - paired[ends]
    else:
        stops = ends = np.flatnonzero(codes == _LF)
    edges = np.concatenate([[0], ends + 1])
    if final and edges[-1] < len(data):
        return np.append(edges, len(data)), np.append(stops, len(data))
    return edges, stops


def _one_of(codes: Array, characters: str) -> Array:
    table = np.zeros(256, bool)
    table[list(characters.encode())] = True
    found: Array = table[codes]
    return found


def _by_parity(codes: Array, edges: Array, stops: Array, syntax: Syntax, final: bool) -> Array | None:
    """The last line of each row, if quotes alternately open and close cells. Otherwise None."""
    quotes = np.flatnonzero(codes == _QUOTE)
    if (final and len(quotes) % 2) or len(codes) > QUOTED_BYTES:
        return None
    # At either end of the text, clipping makes a quote its own neighbour, which passes.
    neighbours = codes.take(np.concatenate([quotes[::2] - 1, quotes[1::2] + 1]), mode="clip")
    if not _one_of(neighbours, f'"\r\n{syntax.delimiter}').all():
        return None
    return np.flatnonzero(np.searchsorted(quotes, stops) % 2 == 0)


def _by_grammar(data: bytes, edges: Array, stops: Array, syntax: Syntax, final: bool) -> tuple[Array, list[int]]:
    """Also gives the lines whose quotes are broken. Each is a row of its own, so that no other is lost with it."""
    patterns, starts, ends = _patterns(syntax), edges.tolist(), stops.tolist()
    lasts, broken, line = [], [], 0
    while line < len(ends):
        start = starts[line]
        if data.find(b'"', start, ends[line]) >= 0:
            end = _end_of_row(patterns, data, start, ends[line], starts[-1], final)
            if end == _UNFINISHED:
                break
            if end == _BROKEN:
                broken.append(line)
            while ends[line] < end:
                line += 1
        lasts.append(line)
        line += 1
    return np.array(lasts, np.int64), broken


def _end_of_row(patterns: _Patterns, data: bytes, start: int, stop: int, whole: int, final: bool) -> int:
    """For a row with a quote in its first line, which ends at `stop`. The text has whole lines up to `whole`."""
    limit = max(start + QUOTED_BYTES, stop)
    row = patterns.row.match(data, start, min(limit + 1, whole))
    if row and row.end() <= limit:
        return row.end()
    if not final and whole <= limit and patterns.unfinished_row.match(data, start, whole):
        return _UNFINISHED
    return _BROKEN


def _blank_rows(data: bytes, codes: Array, starts: Array, stops: Array, syntax: Syntax) -> Array:
    rows = np.flatnonzero(starts < stops)
    for step in range(3):
        rows = rows[_one_of(codes[np.minimum(starts[rows] + step, stops[rows] - 1)], f' \t"{syntax.delimiter}')]
    is_blank = _patterns(syntax).blank.fullmatch
    blank: Array = starts == stops
    blank[rows] = [bool(is_blank(data, starts[row], stops[row])) for row in rows.tolist()]
    return blank
