"""The cursor over the rows of one file, which leaves them as bytes for a step to parse."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.core import ragged
from stoker.core.chunk import ORDINAL, Block, Chunk, Failure, Index, State, StateAt, new_tags
from stoker.core.ragged import Array, RaggedArray
from stoker.errors import DataError, StateError, StokerError
from stoker.formats.encoding import bad_bytes
from stoker.formats.file_source import PackedFiles
from stoker.formats.file_stream import END
from stoker.formats.splits import MOST_LANES
from stoker.formats.text.framing import LINE_BYTES, QUOTED_BYTES, TOO_LONG, Syntax, frame, packed, spans_of, unpacked
from stoker.formats.text.stream import PIECE_BYTES, LineStart, text_from
from stoker.plan.node import Scope
from stoker.runtime.cursor import Cursor
from stoker.runtime.lifetime import Lifetime
from stoker.runtime.memory import Share
from stoker.storage.compression import DecompressionError

_ROW_OVERHEAD = 48
_LEAST_PIECE_BYTES = 4 << 10
_WINDOW_BYTES = 512 << 10  # that are framed at once, since that takes some 100 bytes for each row


class FileLayout(NamedTuple):
    """How one file is read, and what a parser must know of it."""

    path: str
    syntax: Syntax = Syntax()
    start: LineStart = LineStart(END)  # of its first row
    dialect: Any = None


class Lines(Block):
    """Rows as UTF-8 that has not been checked, each with a line feed. A row's ordinal is its line number."""

    def __init__(self, packed: RaggedArray, layouts: dict[int, FileLayout]) -> None:
        self.packed, self.layouts = packed, layouts

    def text(self) -> bytes:
        return np.asarray(self.packed.values).tobytes()

    def listed(self) -> list[bytes]:
        return unpacked(self.packed)

    def paths(self) -> dict[int, str]:
        return {split: layout.path for split, layout in self.layouts.items()}

    def bad_bytes(self) -> dict[int, str]:
        """Returns what is wrong with each row that is not text."""
        rows = self.listed() if bad_bytes(self.text()) else []
        return {row: why for row, data in enumerate(rows) if (why := bad_bytes(data))}

    def take(self, index: Index) -> Block:
        if isinstance(index, slice) and index.step in (None, 1):
            return Lines(self.packed[index], self.layouts)
        # Indexing the ragged array would take 16 bytes of scratch for each byte of text.
        return Lines(packed(np.asarray(self.packed.values), spans_of(self.packed)[index]), self.layouts)

    def nbytes(self) -> int:
        return self.packed.values.nbytes + _ROW_OVERHEAD * len(self.packed)

    def join(self, others: Sequence[Block]) -> Block:
        parts = [part for part in (self, *others) if isinstance(part, Lines)]
        layouts = {split: layout for part in parts for split, layout in part.layouts.items()}
        return Lines(ragged.concatenate([part.packed for part in parts]), layouts)


def line_error(path: str, line: int, what: str) -> DataError:
    return DataError(f"{path}, line {line}: {what}", path, line - 1, line=line)


def line_end(cr_ends_lines: bool) -> re.Pattern[bytes]:
    return re.compile(rb"\r\n|\n|\r(?=.)" if cr_ends_lines else rb"\n", re.DOTALL)


class Stretch(NamedTuple):
    """Consecutive rows of a file."""

    rows: RaggedArray
    offsets: Array
    lines: Array
    failures: dict[int, Failure]
    after: LineStart


def failed_stretch(error: DataError, at: LineStart, after: LineStart | None = None) -> Stretch:
    """Returns one failed row. With nothing `after` it, it stands for the rest of the file."""
    row, failures = packed(b"", np.zeros(2)), {0: Failure(error, counts=after is not None)}
    return Stretch(row, np.array([at.offset]), np.array([at.line]), failures, after or at._replace(offset=END))


def stretches(
    files: PackedFiles,
    number: int,
    syntax: Syntax,
    at: LineStart,
    holding: Callable[[int], None] = lambda size: None,
    verify: bool = False,
    piece_bytes: int = PIECE_BYTES,
) -> Iterator[Stretch]:
    """Yields the rows of a file from a place on. `holding` hears how many bytes are about to be cut into rows."""
    path, pieces = files.paths[number], text_from(files, number, at, verify, piece_bytes)
    data, final = b"", at.offset == END
    damage: DataError | DecompressionError | None = None
    while not final and not damage:
        # Doubling what is left over keeps the scans of a long row linear in all.
        parts, wanted = [data], max(min(len(data), QUOTED_BYTES), 1)
        try:
            while wanted > 0:
                parts.append(next(pieces))
                wanted -= len(parts[-1])
        except StopIteration:
            final = True
        except (DataError, DecompressionError) as error:
            damage = error
        holding(sum(map(len, parts)))
        data = b"".join(parts)
        del parts
        used = 0
        while (found := frame(memoryview(data)[used:], syntax, final, _WINDOW_BYTES)).used_bytes:
            after = LineStart(at.offset + found.used_bytes, at.line + found.used_lines, at.encoding)
            if len(found.spans):
                lines, offsets = found.lines + at.line, found.spans[:, 0].astype(np.int64) + at.offset
                failures = {row: Failure(line_error(path, lines.item(row), why)) for row, why in found.faults.items()}
                yield Stretch(packed(memoryview(data)[used:], found.spans), offsets, lines, failures, after)
            at, used = after, used + found.used_bytes
        data = data[used:]
        if len(data) > LINE_BYTES + 1 and not damage:
            size, data, damage = _pass_line(data, pieces, line_end(syntax.cr_ends_lines))
            after = LineStart(at.offset + size, at.line + 1, at.encoding)
            yield failed_stretch(line_error(path, at.line, TOO_LONG), at, after)
            at = after
    if isinstance(damage, DecompressionError):
        what = f"its {files.compression(number)} data cannot be read from here on: {damage}."
        damage = line_error(path, at.line, f"{what} Fetch or write the file again.")
    if damage:
        yield failed_stretch(damage, at)


def _pass_line(data: bytes, pieces: Iterator[bytes], ends: re.Pattern[bytes]) -> tuple[int, bytes, Any]:
    """Drops a line as it goes by. Gives its size, what follows it, and any damage."""
    size = 0
    while not (end := ends.search(data) if b"\n" in data or b"\r" in data else None):
        size, data = size + len(data) - 1, data[-1:]
        try:
            data += next(pieces)
        except StopIteration:
            return size + 1, b"", None
        except (DataError, DecompressionError) as error:
            return size + 1, b"", error
    return size + end.end(), data[end.end() :], None


class LineCursor(Cursor):
    """A cursor over the rows of one file, which its sequence numbers count. `begin` works out the file's layout."""

    def __init__(
        self, files: PackedFiles, number: int, begin: Callable[[], FileLayout], state: State | None, scope: Scope
    ) -> None:
        self._files, self._number, self._pass_seed, self._verify = files, number, scope.pass_seed, scope.verifies
        self._row: int = state["row"] if state else 0
        self._layout, self._keeps_cr = FileLayout(files.paths[number]), False
        self._lifetime = Lifetime(scope.lifetime)
        self._account = scope.resources.ledger.account(self._lifetime)
        self._chunk_bytes = scope.resources.ledger.chunk_bytes
        lanes = min(len(files.paths), MOST_LANES)  # A shuffle reads so many files side by side.
        self._piece_bytes = max(scope.resources.ledger.share(Share.TEXT) // lanes, _LEAST_PIECE_BYTES)
        self._stretches = self._read(begin, state)
        self._ready: list[Chunk] = []
        self._error: StokerError | None = None  # raised once the rows before it have gone

    def _read(self, begin: Callable[[], FileLayout], state: State | None) -> Iterator[Stretch]:
        if state and state["offset"] == END:
            return
        try:
            self._layout = _, syntax, start, _ = begin()
        except DataError as error:
            yield failed_stretch(error, LineStart())
            return
        if start.offset == END:
            return
        self._keeps_cr = not syntax.cr_ends_lines and not syntax.delimiter
        kept_cr = state.get("keeps_cr", False) if state else self._keeps_cr
        if state and state["encoding"] not in (None, start.encoding):  # Its offset counts the bytes of other text.
            raise self._misread(f'encoding="{state["encoding"]}"')
        if state and state["offset"] > start.offset:
            start = LineStart(state["offset"], state["line"], start.encoding)
        for found in stretches(self._files, self._number, syntax, start, self._hold, self._verify, self._piece_bytes):
            if kept_cr != self._keeps_cr and (kept_cr or ord("\r") in found.rows.values):  # It counts other lines.
                raise self._misread(f"cr_ends_lines={not kept_cr}")
            yield found

    def _misread(self, option: str) -> StateError:
        what = f"The state was saved while {self._layout.path} was read as with {option}."
        return StateError(f"{what} Pass that to the reader, or start the epoch again.")

    def _hold(self, size: int) -> None:
        # The text, and its rows. An ordinary piece is charged even where it does not fit, as a chunk is.
        if size > 4 * PIECE_BYTES:
            self._account.require(2 * size, f"A row of {self._layout.path}", "split or mend its longest rows")
        else:
            self._account.require(0, "", "")
            self._account.adjust(2 * size)

    def _next(self, most: int) -> Chunk | None:
        ready = self._ready
        rows, size = sum(map(len, ready)), sum(chunk.nbytes() for chunk in ready)
        try:
            while rows < most and (size < self._chunk_bytes or not rows) and (found := next(self._stretches, None)):
                ready.append(self._chunk(found))
                rows, size = rows + len(ready[-1]), size + ready[-1].nbytes()
        except StokerError as error:
            self._error = error
        if not ready:
            self._lifetime.stop()
            if self._error:
                raise self._error
            return None
        chunk = Chunk.join(ready)
        self._ready = [chunk.take(slice(most, None))] if rows > most else []
        return chunk.take(slice(most)) if rows > most else chunk

    def _chunk(self, stretch: Stretch) -> Chunk:
        count, first = len(stretch.rows), self._row
        self._row += count
        tags = new_tags(count, self._number, first, self._pass_seed)
        tags[:, ORDINAL] = stretch.lines
        state_at = _state_at(first, stretch.offsets, stretch.lines, stretch.after, self._keeps_cr)
        return Chunk(Lines(stretch.rows, {self._number: self._layout}), tags, stretch.failures, state_at)


def _state_at(first: int, offsets: Array, lines: Array, after: LineStart, keeps_cr: bool) -> StateAt:
    def state_at(seq: int) -> State:
        row = seq - first
        place = after if row == len(offsets) else LineStart(offsets.item(row), lines.item(row), after.encoding)
        return {"row": seq, "keeps_cr": keeps_cr, **place._asdict()}

    return state_at
