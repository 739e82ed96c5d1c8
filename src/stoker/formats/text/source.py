"""The source that streams files of text, whichever format their rows have."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Protocol

from stoker.core.chunk import ORDINAL, SPLIT, Block, Chunk, Failure, State
from stoker.core.frozen import frozen
from stoker.errors import DataError
from stoker.formats.arrow import Complaints
from stoker.formats.file_source import PackedFiles
from stoker.formats.file_stream import ByteStream, Decode, scan_stage
from stoker.formats.partitions import FolderColumns
from stoker.formats.text.lines import FileLayout, LineCursor, Lines, line_error
from stoker.formats.text.stream import is_stored_as_is
from stoker.plan.node import Node, Scope, StoredKey
from stoker.runtime.context import Context
from stoker.runtime.cursor import Cursor
from stoker.storage.files import Version, fetch_heads
from stoker.storage.paths import Paths, common_folder, expand, patterns_of
from stoker.storage.urls import CacheFolder, StorageOptions


class LineParser(Protocol):
    """A format of text: how it makes rows of a file's lines, and elements of those."""

    @property
    def call(self) -> str:
        """The name of the public function that reads the format."""

    @property
    def in_python(self) -> bool:
        """Whether most of the parsing holds the GIL."""

    def begin(self, files: PackedFiles, number: int) -> FileLayout:
        """Returns how to read a file, and where its first row is. A DataError refuses the whole file."""

    def parse(self, chunk: Chunk) -> tuple[Block, Complaints]:
        """Parses a chunk of `Lines`, and says what is wrong with each row that has no value."""


class KnownFiles(PackedFiles):
    """Remembers how the files of one source are laid out, so that later passes need not work it out again."""

    def __init__(self, paths: Sequence[str], versions: Sequence[Version]) -> None:
        super().__init__(paths, versions)
        self._known: dict[int, FileLayout] = {}
        self._dialects: dict[object, object] = {}

    def begin(self, parser: LineParser, number: int) -> FileLayout:
        if number not in self._known:
            layout = parser.begin(self, number)
            # Most files are alike, and a dialect holds the name of every column.
            self._known[number] = layout._replace(dialect=self._dialects.setdefault(layout.dialect, layout.dialect))
        return self._known[number]


def table_files(
    paths: Paths,
    columns: Sequence[str] | None,
    typed: Collection[str],
    storage_options: StorageOptions,
    local_cache: CacheFolder,
    call: str,
    nulls: Collection[str] = (),
) -> tuple[KnownFiles, FolderColumns]:
    """Returns the files of a table, and the columns that their `key=value` folders give."""
    found = expand(patterns := patterns_of(paths), storage_options, local_cache, call)
    files = KnownFiles.of(found)
    return files, FolderColumns.of(files.paths, common_folder(patterns, found), columns, typed, nulls)


@frozen
class TextFiles(ByteStream):
    files: KnownFiles
    parser: LineParser

    @property
    def stored_key(self) -> StoredKey:
        return StoredKey(self.parser.call, "files mix_seed own parser settings")

    def describe(self, split: int, ordinal: int) -> str:
        return f"line {ordinal} of {self.files.paths[split]}"

    def open_split(self, split: int, state: State | None, scope: Scope, strided: bool) -> Cursor:
        return LineCursor(self.files, split, functools.partial(self.files.begin, self.parser, split), state, scope)

    def is_lost(self, split: int) -> bool:
        try:
            self.files.begin(self.parser, split)
        except DataError:  # Reading reports it.
            return True
        return False

    def can_seek(self, split: int, state: State) -> bool:
        return is_stored_as_is(self.files, split, state["encoding"])

    def expect(self, splits: list[int]) -> None:
        fetch_heads(self.files, splits)
        list(self.files.each(self.is_lost, [split for split in splits if self.files.url(split)]))  # for their layouts

    def reader(self, batch_size: int) -> Node:
        parse = functools.partial(_parsed, self.parser)  # Workers need not be sent the list of files.
        return scan_stage(self, Decode(f"{self.label()}: parse", parse, movable=self.parser.in_python), batch_size)


@frozen
class PlainFiles(TextFiles):
    row_name = "line"


def _parsed(parser: LineParser, chunk: Chunk, context: Context) -> Chunk:
    """Turns a chunk of `Lines` into elements. Rows that had failed keep their first error."""
    assert isinstance(chunk.block, Lines)
    values, complaints = parser.parse(chunk)
    paths, tags = chunk.block.paths(), chunk.tags
    failures = {
        row: Failure(line_error(paths[tags.item(row, SPLIT)], tags.item(row, ORDINAL), why))
        for row, why in complaints.items()
    }
    return Chunk(values, tags, failures | chunk.failures)
