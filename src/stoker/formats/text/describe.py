"""Says what a file of text holds, for `stoker inspect`."""

from __future__ import annotations

import codecs
import os
import re
from typing import NamedTuple

from stoker.errors import DataError
from stoker.formats.file_source import PackedFiles
from stoker.formats.file_stream import END
from stoker.formats.partitions import NO_FOLDERS
from stoker.formats.text.delimited import Delimited
from stoker.formats.text.dialect import Dialect, Options
from stoker.formats.text.jsonl import JsonLines
from stoker.formats.text.kinds import spelled
from stoker.formats.text.lines import stretches
from stoker.formats.text.plain import PlainText
from stoker.formats.text.stream import LineStart, text_from
from stoker.storage.compression import DecompressionError
from stoker.storage.empty_shards import PACKED_NAME
from stoker.storage.files import streaming

_READERS = {"csv": "read_csv", "tsv": "read_csv", "jsonl": "read_jsonl", "ndjson": "read_jsonl", "txt": "read_text"}
_FORMATS = {"read_csv": "CSV", "read_jsonl": "JSON Lines", "read_text": "Text"}
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_OBJECTS = re.compile(rb"\s*\{[^\r\n]*\}\s*(\Z|(?<=[\r\n])\{)")


class Description(NamedTuple):
    reader: str  # such as "read_csv"
    format: str  # such as "CSV, gzip; utf-16, delimiter ';', decimal comma"
    rows: int  # before any damage. They are counted, not parsed.
    columns: dict[str, str]  # the type of each
    damage: DataError | None


def reader_for(path: str) -> str | None:
    """Names the function that reads a file, by its extension and first lines. None if it is not lines of text."""
    extension = os.path.splitext(PACKED_NAME.sub("", path))[1][1:].lower()
    if reader := _READERS.get(extension):
        return reader
    try:
        head = next(text_from(PackedFiles.of([path]), 0, LineStart()), b"").removeprefix(codecs.BOM_UTF8)
    except (DataError, DecompressionError):
        return None
    objects = _OBJECTS.match(head)
    if extension == "json":  # One object is a document, for `load`.
        return "read_jsonl" if objects and objects[1] else None
    return None if not head or _CONTROLS.search(head) else "read_jsonl" if objects else "read_text"


def describe(path: str) -> Description | None:
    """Describes a file, or returns None if it is not text. Raises the DataError of one that is refused as a whole."""
    if (reader := reader_for(path)) is None:
        return None
    with streaming(PackedFiles.of([path]), 0) as files:
        return _described(files, reader)


def _described(files: PackedFiles, reader: str) -> Description:
    parser: PlainText | Delimited | JsonLines = PlainText(None)
    if reader == "read_csv":
        parser = Delimited.of(files, Options(), {}, None, NO_FOLDERS)
    elif reader == "read_jsonl":
        parser = JsonLines.of(files, None, None, {}, None, NO_FOLDERS)
    columns = {} if isinstance(parser, PlainText) else {name: spelled(kind) for name, kind in parser.kinds.items()}
    _, syntax, place, dialect = parser.begin(files, 0)
    rows, damage = 0, None
    for stretch in stretches(files, 0, syntax, place):
        place = stretch.after
        if place.offset == END and isinstance(error := stretch.failures[0].error, DataError):
            damage = error
        else:
            rows += len(stretch.rows)
    details = [place.encoding or "utf-8"]
    if isinstance(dialect, Dialect):
        details.append(f"delimiter {syntax.delimiter!r}")
        if any(notation.decimal == "," for notation in dialect.notations):
            details.append("decimal comma")
    compression = files.compression(0) or "plain"
    return Description(reader, f"{_FORMATS[reader]}, {compression}; {', '.join(details)}", rows, columns, damage)
