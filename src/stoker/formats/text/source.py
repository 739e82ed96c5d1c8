"""The source that streams files of text, whichever format their rows have."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import ClassVar, Protocol

from stoker.errors import DataError
from stoker.formats.arrow import Complaints
from stoker.formats.streams import FileStream
from stoker.formats.text.framing import Syntax
from stoker.formats.text.lines import END, LineCursor, Origin, with_values
from stoker.formats.text.stream import Place, TextStream
from stoker.plan.node import Scope
from stoker.plan.step import Step, Work
from stoker.runtime.chunk import Block, Chunk, State
from stoker.runtime.cursor import Cursor
from stoker.runtime.frozen import frozen
from stoker.runtime.run import Context
from stoker.storage.files import Files, Version


class Parser(Protocol):
    @property
    def in_python(self) -> bool:
        """Most of its work holds the GIL."""

    def begin(self, files: Files, number: int) -> tuple[Origin, Syntax, Place]:
        """How to read a file, and where its first row is. A DataError refuses the whole file."""

    def parse(self, chunk: Chunk) -> tuple[Block, Complaints]:
        """Takes a chunk of `Lines`."""


class KnownFiles(Files):
    """Remembers how the files of one source are laid out, so that later passes need not work it out again."""

    def __init__(self, paths: Sequence[str], versions: Sequence[Version]) -> None:
        super().__init__(paths, versions)
        self._known: dict[int, tuple[Origin, Syntax, Place]] = {}
        self._dialects: dict[object, object] = {}

    def begin(self, parser: Parser, number: int) -> tuple[Origin, Syntax, Place]:
        if number not in self._known:
            (path, dialect), syntax, first = parser.begin(self, number)
            # Most files are alike, and a dialect holds the name of every column.
            self._known[number] = Origin(path, self._dialects.setdefault(dialect, dialect)), syntax, first
        return self._known[number]


@frozen
class TextFiles(FileStream):
    files: KnownFiles
    parser: Parser
    settings: tuple[str, ...] = ()  # the options that decide which lines are rows
    call: ClassVar[str] = "read_text"
    row_name: ClassVar[str] = "line"

    def terms(self) -> list[str]:
        return [*self.settings, *super().terms()]

    def describe(self, split: int, ordinal: int) -> str:
        return f"line {ordinal} of {self.files.paths[split]}"

    def open_split(self, split: int, state: State | None, scope: Scope, strided: bool) -> Cursor:
        return LineCursor(self.files, split, functools.partial(self.files.begin, self.parser, split), state, scope)

    def size_left(self, split: int, state: State | None) -> int:
        size, offset = self.files.versions[split].size, state["offset"] if state else 0
        # Offsets count unpacked bytes of UTF-8, so one past the file's size need not be its end.
        return 0 if offset == END or not size else max(size - offset, 1) if offset <= size else size // 2 + 1

    def stored_offset(self, split: int, state: State) -> int:
        stream = TextStream(self.files, split, Place(state["offset"], state["line"], state["encoding"]), lambda: None)
        return max(int(state["offset"]), 0) if stream.seeks else 0

    def expect(self, splits: list[int]) -> None:
        def begin(number: int) -> None:
            with contextlib.suppress(DataError):  # Reading reports it.
                self.files.begin(self.parser, number)

        super().expect(splits)
        list(self.files.each(begin, [split for split in splits if self.files.url(split)]))

    def steps(self) -> tuple[Step, ...]:
        return (Parse(self.label(), self.parser),)


@frozen
class CsvFiles(TextFiles):
    call = "read_csv"
    row_name = "row"


@frozen
class JsonlFiles(TextFiles):
    call = "read_jsonl"
    row_name = "row"


@frozen
class Parse(Step):
    source: str
    parser: Parser

    def label(self) -> str:
        return f"{self.source}: parse"

    @property
    def work(self) -> Work:
        return Work.NATIVE

    @property
    def movable(self) -> bool:
        return self.parser.in_python

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return with_values(chunk, *self.parser.parse(chunk))
