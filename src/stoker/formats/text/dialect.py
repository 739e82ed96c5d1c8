"""Works out how one delimited file is laid out: its delimiter, its header and its decimal mark."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stoker.errors import DataError
from stoker.formats.text.cells import NULLS, Marks, is_number, readings, shapes_of
from stoker.formats.text.framing import BAD_QUOTE, LINE_BYTES, TOO_LONG, Syntax, frame
from stoker.formats.text.kinds import mostly
from stoker.formats.text.lines import line_error, not_text
from stoker.formats.text.stream import PIECE_BYTES, Place, TextStream
from stoker.storage.compression import Damaged
from stoker.storage.files import Files

MOST_COLUMNS = 250_000
_DELIMITERS = ",;\t|"
_JUDGED_ROWS = 100
_JUDGED_CELLS = 1000
_LEAST_LINES = 8
_SEP_LINE = re.compile(rb'"?sep=([,;\t|:^~ ])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_LINE_END = re.compile(rb"\r\n|\n|\r")
_NAME_THE_HEADER = "Pass header= with the number of the header's line, or names=[...] if the file has none."


class Options(NamedTuple):
    """What the user has settled."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quoted: bool = True
    header: int | None = None  # its line
    names: tuple[str, ...] | None = None
    null_values: frozenset[str] = frozenset()
    columns: tuple[str, ...] | None = None
    text_columns: frozenset[str] = frozenset()

    def reads(self, name: str | None) -> bool:
        return self.columns is None or name in self.columns


class Dialect(NamedTuple):
    """Files with equal dialects can be parsed together."""

    syntax: Syntax
    marks: Marks
    names: tuple[str | None, ...]  # None for a column with neither a name nor values, as a last delimiter makes
    widths: tuple[int, ...]  # the counts of cells that a row may have, the usual one first


class _Row(NamedTuple):
    cells: list[str]  # stripped
    line: int
    lines: int
    offset: int

    @property
    def used(self) -> int:
        return next((place for place in range(len(self.cells), 0, -1) if self.cells[place - 1]), 0)

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


class _Head(NamedTuple):
    path: str
    data: bytes
    whole: bool
    start: Place

    def rows(self, syntax: Syntax, most: int | None = None) -> list[_Row]:
        """Leaves out rows with broken quotes. Bytes that are no text stay, as lone surrogates."""
        cut = _after_lines(self.data, 4 * most) if most else len(self.data)
        found = frame(self.data[:cut], syntax, self.whole and cut == len(self.data))
        if cut < len(self.data) and len(found.starts) < _LEAST_LINES:
            found = frame(self.data, syntax, self.whole)
        rows: list[_Row] = []
        cells = 0
        for number, (start, stop, line) in enumerate(zip(*(column.tolist() for column in found[:3]), strict=True)):
            if most and (len(rows) == most or (cells > _JUDGED_CELLS and len(rows) >= 3 * _LEAST_LINES)):
                break
            if self.data.count(syntax.delimiter.encode(), start, stop) >= MOST_COLUMNS:
                if not rows:
                    what = f"{syntax.delimiter!r} divides it into more than the limit of {MOST_COLUMNS:,} columns."
                    raise line_error(
                        self.path, self.start.line + line, f"{what} If it is no delimiter, pass delimiter=."
                    )
            elif number not in found.faults:
                text = self.data[start:stop].decode(errors="surrogateescape")
                stripped = [cell.strip() for cell in syntax.cells(text)]
                lines = 1 + text.count("\n") + text.count("\r") - text.count("\r\n")
                rows.append(_Row(stripped, self.start.line + line, lines, self.start.offset + start))
                cells += len(stripped)
        return rows

    def after(self, lines: int) -> _Head:
        size = _after_lines(self.data, lines)
        start = Place(self.start.offset + size, self.start.line + lines, self.start.encoding)
        return _Head(self.path, self.data[size:], self.whole, start)


def _after_lines(data: bytes, count: int) -> int:
    end = next(itertools.islice(_LINE_END.finditer(data), count - 1, None), None) if count else None
    return end.end() if end else len(data) if count else 0


def find_dialect(files: Files, number: int, options: Options) -> tuple[Dialect, Place] | None:
    """With the place of the first row, or None for a file with nothing in it."""
    head = _read_head(files, number, options)
    delimiters = options.delimiter or _DELIMITERS
    if options.header:
        if head.data and not (head := head.after(options.header - 1)).data.strip():
            raise line_error(head.path, options.header, f"there is no header here. {_NAME_THE_HEADER}")
    elif hint := _SEP_LINE.match(head.data):
        head, delimiters = head.after(1), options.delimiter or hint[1].decode()
    if head.whole and not head.data.strip(f" \t\r\n{delimiters}".encode()):
        return None
    present = [delimiter for delimiter in delimiters if delimiter == delimiters[0] or delimiter.encode() in head.data]
    guess = _best([_guess(head, delimiter, options) for delimiter in present], head)
    if guess.error:
        raise guess.error
    if guess.header:
        _check_titles(head, guess.header, guess.syntax)
        head = head.after(guess.header.line + guess.header.lines - head.start.line)
    names = _names(guess, head, options)
    widths = tuple(dict.fromkeys((guess.width, len(options.names or (guess.header.cells if guess.header else ())))))
    return Dialect(guess.syntax, _marks(head, guess.syntax, names, widths, options), names, widths), head.start


def _check_titles(head: _Head, header: _Row, syntax: Syntax) -> None:
    """A header whose quotes are broken must not pass for a title."""
    titles = frame(head.data[: header.offset - head.start.offset], syntax, True)
    for row, why in titles.faults.items():
        if head.data.count(syntax.delimiter.encode(), titles.starts[row], titles.stops[row]) + 1 >= len(header.cells):
            raise line_error(head.path, head.start.line + titles.lines.item(row), why)


def _read_head(files: Files, number: int, options: Options) -> _Head:
    """The same bytes however the file is stored: the first piece, or that doubled until it holds some lines."""
    path = files.paths[number]
    stream = TextStream(files, number, Place(encoding=options.encoding), lambda: None)
    data, size, lines, whole = b"", PIECE_BYTES, _LEAST_LINES + (options.header or 0), True
    try:
        pieces = iter(stream)
        while True:
            parts, held = [data], len(data)
            while held <= size and (piece := next(pieces, None)) is not None:
                parts.append(piece)
                held += len(piece)
            data = b"".join(parts)
            if held <= size:
                break
            found = max(data.count(b"\n", 0, size), data.count(b"\r", 0, size))
            if found >= lines or size >= LINE_BYTES or (found > lines - _LEAST_LINES + 1 and size >= 16 * PIECE_BYTES):
                data, whole = data[:size], False
                break
            size *= 2
    except Damaged as damage:  # The cursor reports it, after the rows before it.
        data, whole = b"".join(parts), False
        if b"\n" not in data and b"\r" not in data:
            what = f"its {stream.compression} data cannot be read: {damage}. Fetch or write the file again."
            raise line_error(path, 1, what) from None
    if not whole and b"\n" not in data and b"\r" not in data:
        raise line_error(path, 1, TOO_LONG)
    mark = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    return _Head(path, data[mark:], whole, Place(mark, 1, stream.encoding))


class _Guess(NamedTuple):
    """The table that one delimiter would give."""

    syntax: Syntax
    width: int
    header: _Row | None
    body: list[_Row]
    score: float
    error: DataError | None = None


def _best(guesses: list[_Guess], head: _Head) -> _Guess:
    best, *others = sorted(guesses, key=lambda guess: (guess.width == 1, -guess.score, guess.error is not None))
    if best.width == 1:  # No delimiter divides most rows. A comma is then the one to complain of, where it occurs.
        return guesses[0]
    # Under a header of one cell, rows of many widths are lists within one column, and not a table below a title.
    alone = guesses[0]
    is_column = alone.header and not alone.error and all(len(row.cells) == 1 for row in [alone.header, *alone.body])
    if is_column and best.header and alone.header and best.header.line > alone.header.line:
        fitting = sum(len(row.cells) == best.width for row in best.body)
        if len(best.body) - fitting > max(len(best.body) // 10, 1):
            return alone
    if others and others[0].width > 1 and not others[0].error and best.score - others[0].score < 0.05:
        one, other = best.syntax.delimiter, others[0].syntax.delimiter
        raise DataError(
            f"{head.path}: both {one!r} and {other!r} divide its rows evenly. Say which is meant with delimiter=.",
            head.path,
        )
    return best


def _guess(head: _Head, delimiter: str, options: Options) -> _Guess:
    syntax = Syntax(True, delimiter, options.quoted, padded=delimiter != " ")
    rows = head.rows(syntax, _JUDGED_ROWS)
    if not rows:
        what = BAD_QUOTE if b'"' in head.data else f"no row can be read from here on. {_NAME_THE_HEADER}"
        return _Guess(syntax, 1, None, [], 0, line_error(head.path, head.start.line, what))
    widths = Counter(len(row.cells) for row in rows[1:] if not row.cells[0].startswith("#"))
    widths[len(rows[0].cells)] += 1
    width = max(widths, key=lambda count: (widths[count], count == len(rows[0].cells) > 1, count))
    error, first = None, 0
    if options.names and not options.header:
        header = None
    else:
        first, error = (0, None) if options.header else _header(rows, width, head.path, delimiter, options)
        header = rows[first]
    body = rows[first + (header is not None) :]
    named = options.names or (header.cells if header else [])
    fitting = [row for row in body if len(row.cells) == width]
    # Rows may differ from their header only by empty cells at the end.
    if not fitting or any(named[width:]) or any(row.used > len(named) for row in fitting):
        usual, width = width, len(named)
    else:
        usual = width
    cells = [cell for row in [header, *body] if row for cell in row.cells if cell]
    numbers = sum(map(is_number, cells))
    others = frozenset(_DELIMITERS) - {delimiter}
    foreign = sum(not others.isdisjoint(cell) and not is_number(cell) for cell in cells)
    score = widths[usual] / widths.total() + (numbers - foreign / 2) / max(len(cells), 1) + (first == 0) / 2
    syntax = syntax._replace(padded=syntax.padded and _is_padded(head, syntax, [*rows[first:]]))
    return _Guess(syntax, width, header, body, score, error)


def _is_padded(head: _Head, syntax: Syntax, rows: list[_Row]) -> bool:
    """Whether a space follows every delimiter of the header, or of all the rows."""

    def padded(row: _Row) -> bool:
        start = row.offset - head.start.offset
        end = _LINE_END.search(head.data, start)
        line = re.sub(rb'"[^"]*(?:"|$)', b"x", head.data[start : end.start() if end else None]).rstrip()
        cells = line.removesuffix(syntax.delimiter.encode()).split(syntax.delimiter.encode())[1:]
        return bool(cells) and all(cell.startswith(b" ") for cell in cells)

    return padded(rows[0]) or (len(rows) > 2 and all(map(padded, rows[1:])))


def _header(rows: list[_Row], width: int, path: str, delimiter: str, options: Options) -> tuple[int, DataError | None]:
    """The first row that names the columns. Rows above it are passed over only if they cannot be the header."""
    table = [row for row in rows if len(row.cells) == width]
    used = Counter(row.used for row in table).most_common(1)[0][0]
    used = max(used, min(max(row.used for row in table), 2))  # However empty its rows, a title cannot name two columns.
    numeric = [place for place in range(width) if _holds_numbers([row.cells[place] for row in table[1:] or table])]

    def is_titles(row: _Row) -> bool:  # It has words where the rows below have numbers.
        cells = {row.cells[place] for place in numeric if place < len(row.cells)} - NULLS - options.null_values
        return any(cell.lower() != "nan" for cell in cells) and not any(map(is_number, cells))

    def after_gap(place: int) -> bool:
        return place > 0 and rows[place].line > rows[place - 1].line + rows[place - 1].lines

    def is_full(row: _Row) -> bool:
        unnamed_index = not row.cells[0] and row.filled == used - 1
        return (len(row.cells) == width or row.used == used) and (2 * row.filled > used or unnamed_index)

    first = next((place for place, row in enumerate(rows) if is_full(row)), 0)
    # A comment that happens to be as wide as the table. With data straight below, it is the header, as NumPy writes it.
    plain = next((place for place in range(first, len(rows)) if not rows[place].cells[0].startswith("#")), first)
    if is_full(rows[plain]) and is_titles(rows[plain]):
        first = plain
    gaps = [place for place in range(first + 1, min(len(rows), 2 * _LEAST_LINES)) if after_gap(place)]
    # A title or a few details as wide as the table, then an empty row, then the header.
    if len(gaps) == 1 and gaps[0] < min(_LEAST_LINES, len(rows) - 1) and is_full(below := rows[gaps[0]]):
        above = rows[first : gaps[0]]
        narrower = all(row.used < below.used for row in above)
        if narrower or (
            len(above) < 3
            and is_titles(below)
            and not any(map(is_number, below.cells))
            and below.cells != above[0].cells
            and (len(above) == 1 or all(map(is_titles, above)))
        ):
            first = gaps[0]
    header = rows[first]
    wide = [place for place in range(first) if rows[place].filled > 1 and not rows[place].cells[0].startswith("#")]
    if wide and not is_titles(header) and not any(map(after_gap, range(wide[-1] + 1, first + 1))):
        return wide[-1], None  # Its rows then fail one by one, with a message that names header=.
    if _is_data(header, [row for row in table if row.line > header.line]):
        one_column = ' If it is one column with decimal commas, pass delimiter=";".' * (width == 2 and delimiter == ",")
        what = f"{delimiter.join(header.cells)[:60]!r} looks like data, not like a header. {_NAME_THE_HEADER}"
        return first, line_error(path, header.line, what + one_column)
    return first, None


def _holds_numbers(cells: Sequence[str]) -> bool:
    values = [cell for cell in cells if cell not in NULLS]
    return 2 * sum(map(is_number, values)) > len(values)


def _is_data(row: _Row, below: list[_Row]) -> bool:
    """It has a number above every column of numbers, and they are not 0, 1, 2 or a run of years."""
    columns = zip(row.cells, zip(*(other.cells for other in below or [row]), strict=True), strict=False)
    cells = [cell for cell, column in columns if cell not in NULLS and _holds_numbers(column)]
    if not cells or not all(map(is_number, cells)):
        return False
    if not all(cell.isascii() and cell.isdigit() for cell in cells):
        return True
    numbers = list(map(int, cells))
    years = len(numbers) > 1 and numbers == sorted(set(numbers)) and numbers[0] >= 1800 and numbers[-1] <= 2200
    return not years and (numbers != list(range(len(numbers))) or len(numbers) < row.filled)


def _names(guess: _Guess, head: _Head, options: Options) -> tuple[str | None, ...]:
    given = list(options.names or (guess.header.cells if guess.header else ()))
    line = guess.header.line if guess.header else 1
    try:
        "".join(given).encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        raise line_error(head.path, line, not_text(error)) from None
    given += [""] * (guess.width - len(given))
    has_values = {place for row in guess.body if len(row.cells) <= len(given) for place, c in enumerate(row.cells) if c}
    names = tuple(name or (f"column_{at + 1}" if at in has_values else None) for at, name in enumerate(given))
    for name, count in Counter(names).items():
        if count > 1 and name is not None and options.reads(name):
            raise line_error(
                head.path,
                line,
                f'{count} columns are named "{name}". Rename them with names=[...] and header={line}, or leave them '
                "out with columns=.",
            )
    return names


def _marks(
    head: _Head, syntax: Syntax, names: tuple[str | None, ...], widths: tuple[int, ...], options: Options
) -> Marks:
    """A number such as 0,5 or 1,234.5 shows the mark for the whole file. One such as 1,234 does not."""
    if options.decimal:
        return Marks(options.decimal)
    lean = "" if syntax.delimiter == ";" else "."
    if (lean and b"," not in head.data) or (syntax.delimiter == "," and b'"' not in head.data):
        return Marks("." if b"." in head.data else None, lean)
    rows = [row for row in head.rows(syntax) if len(row.cells) in widths]
    votes: Counter[str] = Counter()
    doubts = []
    for place, name in enumerate(names):
        if not options.reads(name) or name in options.text_columns:
            continue
        cells = [row.cells[place] for row in rows if place < len(row.cells)]
        found = [(readings(shape), count) for shape, count in shapes_of(cells, options.null_values).items()]
        numbers = sum(count for ways, count in found if ways)
        if mostly(numbers, sum(count for _, count in found) - numbers):
            for ways, count in found:
                votes.update(dict.fromkeys(ways, count) if len(ways) == 1 else {})
            if any(len(set(ways.values())) > 1 for ways, _ in found):
                doubts.append((place, name, any(len(ways) == 2 and len(set(ways.values())) == 1 for ways, _ in found)))
    if votes:
        return Marks("," if votes[","] > votes["."] else ".")
    # Beside 776, "6,718" in a file that commas divide is a larger count. Alone, it could as well be a fraction.
    if syntax.delimiter == "," and any(has_whole_numbers for _, _, has_whole_numbers in doubts):
        return Marks(".")
    for (place, name, _), row in itertools.product(doubts, rows):
        cell = "".join(row.cells[place : place + 1])
        if len(set(readings(cell).values())) > 1 and not (lean and lean in cell):
            raise line_error(head.path, row.line, f'column "{name}" {two_readings(cell)}')
    return Marks(None, lean)


def two_readings(cell: str) -> str:
    ways = readings(cell)
    return (
        f'holds {cell!r}, which is {ways["."]} with decimal="." and {ways[","]} with decimal=",". '
        "Pass the one that is meant."
    )
