"""CSV and its kin: settles the types of the columns, and parses rows into them.

Native loops split a chunk into cells and read the plainly written numbers. Python converts each other cell, once for
each spelling. So no value depends on which rows share its chunk.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.core.chunk import ORDINAL, SPLIT, Block, Chunk, Rows
from stoker.core.frozen import frozen
from stoker.core.ragged import Array
from stoker.errors import DataError
from stoker.formats.arrow import Complaints, TableConverter, integers, null_rows, pyarrow, strings
from stoker.formats.file_source import PackedFiles
from stoker.formats.partitions import NO_FOLDERS, FolderColumns
from stoker.formats.text import tables
from stoker.formats.text.dialect import Dialect, Options, find_layout
from stoker.formats.text.framing import Cells, packed, spans_of
from stoker.formats.text.kinds import FLOAT, INT, TEXT, arrow_type, fill_for
from stoker.formats.text.lines import FileLayout, Lines
from stoker.formats.text.notation import NULLS, Notation, Tally, is_lossy, readings

_FIRST_LINES = 10
_NULL_AS_TEXT = ' If its cells are text, keep them as written by giving it "str" in types=.'
_MEND_CELLS = (
    "Mend the row, and quote any cell that holds the delimiter. For another layout, pass delimiter=, or header= and "
    "perhaps names=. If the file is no table, leave it out with a glob."
)
_QUOTES_IN_DOUBT = (
    "it has a cell that starts with a quote, and reads as well if that is plain text. Pass quoted=False to keep such "
    "quotes and read each line as a row, or quoted=True if they enclose cells."
)


@frozen
class Delimited:
    options: Options
    kinds: dict[str, np.dtype[Any]]
    fill_nulls: Any
    empty_is_null: frozenset[str]  # the columns of text in which an empty cell is not the empty string
    in_python: bool  # the sample has numbers that are not plainly written
    asked: frozenset[str] = frozenset()  # the columns to which the user gave a type that could also have been found
    folders: FolderColumns = NO_FOLDERS

    call = "read_csv"

    @staticmethod
    def of(
        files: PackedFiles, options: Options, types: Mapping[str, Any], fill_nulls: Any, folders: FolderColumns
    ) -> Delimited:
        pyarrow(purpose="Reading CSV")
        tallies: dict[str, Tally] = collections.defaultdict(Tally)
        dialects: dict[int, Dialect] = {}

        def begin(number: int) -> FileLayout:
            if not (layout := find_layout(files, number, options)).dialect:
                raise DataError("it is empty")
            dialects[number] = layout.dialect
            return layout

        for number, rows in tables.sample(files, begin):
            dialect, stops = dialects[number], np.cumsum([0, *map(len, rows)], dtype=np.uint32)
            spans = np.column_stack([stops[:-1], stops[1:]])
            cells = Cells.fitting(b"".join(rows), spans, dialect.syntax, dialect.widths)
            for place, name in enumerate(dialect.names):
                if name is not None:
                    tally = tallies[name]
                    if options.reads(name) and name not in types:
                        tally.add(cells, place, dialect.notations[place], options.null_values)
        where = files.paths[min(dialects, default=0)]
        found = {name: tally.kind() for name, tally in tallies.items()}
        kinds: dict[str, Any] = tables.settled(found, options.columns, types, fill_nulls, folders, TEXT, where)
        tables.check_table_fills(kinds if dialects else {}, fill_nulls)
        empty_is_null = frozenset(
            name
            for name, kind in kinds.items()
            if kind is TEXT
            and (isinstance(fill_for(fill_nulls, name), str) or (found.get(name) is None and name not in types))
        )
        in_python = any(kind is not TEXT and not tallies[name].plain for name, kind in kinds.items())
        asked = frozenset(name for name, kind in types.items() if kind in (INT, FLOAT))
        return Delimited(options, kinds, fill_nulls, empty_is_null, in_python, asked, folders)

    def begin(self, files: PackedFiles, number: int) -> FileLayout:
        layout = path, _, _, dialect = find_layout(files, number, self.options)
        others = [name for name in (dialect.names if dialect else ()) if name is not None and name not in self.kinds]
        if others and self.options.columns is None:
            raise DataError(
                f'{path}: has a column "{others[0]}", which the files that were sampled lack. Pass columns= to say '
                f"which to read: they have {list(self.kinds)[:50]}.",
                path,
            )
        return layout

    @functools.cached_property
    def _converter(self) -> TableConverter:
        pa = pyarrow()
        return TableConverter(
            pa.schema({name: arrow_type(pa, kind) for name, kind in self.kinds.items()}), self.fill_nulls
        )

    def parse(self, chunk: Chunk) -> tuple[Block, Complaints]:
        pa, block = pyarrow(), chunk.block
        assert isinstance(block, Lines)
        groups: dict[Dialect | None, list[int]] = {}
        for split, layout in block.layouts.items():
            groups.setdefault(layout.dialect, []).append(split)
        places = [np.flatnonzero(np.isin(chunk.tags[:, SPLIT], splits)) for splits in groups.values()]
        parts = []
        complaints: Complaints = {}
        for dialect, within in zip(groups, places, strict=True):
            if len(within):
                part = chunk if len(groups) == 1 else chunk.take(within)
                arrays, found = self._arrays(part, dialect) if dialect else ({}, {})  # None for a file that is refused
                for name in (lacking := self.kinds.keys() - arrays.keys()):
                    arrays[name] = pa.nulls(len(part), arrow_type(pa, self.kinds[name]))
                ordered = [arrays[name] for name in self.kinds]
                table = pa.Table.from_arrays(ordered, schema=self._converter.arrow_schema)
                table, misfits = self.folders.added_to(table, block.paths(), part.tags[:, SPLIT], lacking.__contains__)
                parts.append(table)
                complaints |= {within.item(row): why for row, why in (misfits | found).items()}
        if not self.kinds:
            return Rows([None] * len(chunk)), complaints
        table = pa.concat_tables(parts).take(integers(np.argsort(np.concatenate(places)))) if parts[1:] else parts[0]
        columns, nulls = self._converter.convert(table)
        return columns, self.folders.explained(nulls, block.paths(), chunk.tags[:, SPLIT], _NULL_AS_TEXT) | complaints

    def _arrays(self, chunk: Chunk, dialect: Dialect) -> tuple[dict[str, Any], Complaints]:
        """Returns an Arrow array for each column that is read and that these rows have."""
        cells, complaints = _split(chunk, dialect)
        count, nulls = len(chunk), self.options.null_values
        # Columns that are read alike are converted together, so that a wide table takes few calls.
        alike: dict[tuple[np.dtype[Any], Notation, bool], dict[int, str]] = collections.defaultdict(dict)
        for place, name in enumerate(dialect.names):
            if name in self.kinds:
                kind = self.kinds[name]
                named = name in self.empty_is_null if kind == TEXT else name in self.asked or kind not in (INT, FLOAT)
                alike[kind, Notation() if kind == TEXT else dialect.notations[place], named][place] = name
            elif name is None and not self.options.columns:
                for row, cell in enumerate(cells.strings(cells.spans[place])):
                    if cell.strip() not in NULLS and cell not in nulls:
                        why = f"cell {place + 1} holds {cell[:40]!r}, but has no name. Pass columns= or names=."
                        complaints.setdefault(row, why)
        arrays: dict[str, Any] = {}
        for (kind, notation, named), group in alike.items():
            spans, names = cells.spans[list(group)].reshape(-1, 2), list(group.values())
            if kind == TEXT:
                array = _texts(cells, spans, nulls | {""} if named else nulls)
            else:
                array, refused = _values(cells, spans, kind, notation, named, nulls)
                for at, cell in refused.items():
                    name, line = names[at // count], chunk.tags.item(at % count, ORDINAL)
                    complaints.setdefault(at % count, _misfit(cell, name, kind, notation, named, line))
            arrays |= {name: array.slice(turn * count, count) for turn, name in enumerate(names)}
        return arrays, complaints


def _split(chunk: Chunk, dialect: Dialect) -> tuple[Cells, Complaints]:
    """Returns the cells of a chunk. Those of a row that has failed are empty."""
    lines = chunk.block
    assert isinstance(lines, Lines)
    text, complaints = lines.text(), lines.bad_bytes()
    cells = Cells.of(text, spans_of(lines.packed), dialect.syntax, len(dialect.names))
    for row in np.flatnonzero(~np.isin(cells.counts, dialect.widths)).tolist():
        count = "1 cell" if cells.counts[row] == 1 else f"{cells.counts[row]} cells"
        complaints.setdefault(row, f"it has {count}, but the header has {dialect.widths[0]}. {_MEND_CELLS}")
    if not dialect.trusts_quotes and b'"' in text:
        doubts = (row for row, data in enumerate(lines.listed()) if b'"' in data and dialect.doubts_quotes(data))
        complaints |= dict.fromkeys(doubts, _QUOTES_IN_DOUBT)
    cells.spans[:, [*complaints, *chunk.failures]] = 0
    return cells, complaints


def _texts(cells: Cells, spans: Array, nulls: frozenset[str], trimmed: bool = False) -> Any:
    """Returns the cells as an Arrow array of strings."""
    pa, joined = pyarrow(), packed(cells.text, spans, b"")
    buffers = [None, pa.py_buffer(joined.offsets.astype(np.int32)), pa.py_buffer(joined.values)]
    texts = pa.Array.from_buffers(pa.string(), len(spans), buffers)
    if not nulls:
        return texts
    compute = pyarrow("pyarrow.compute")
    is_null = compute.is_in(texts, strings(nulls))
    if trimmed:
        texts = compute.utf8_trim_whitespace(texts)
        is_null = compute.or_(is_null, compute.is_in(texts, strings(nulls)))
    return compute.if_else(is_null, pa.nulls(len(texts), pa.string()), texts)


def _values(
    cells: Cells, spans: Array, kind: np.dtype[Any], notation: Notation, asked: bool, nulls: frozenset[str]
) -> tuple[Any, dict[int, str]]:
    """Returns the cells as an Arrow array of numbers, booleans or times, and those that are none, by their place."""
    pa, valid = pyarrow(), spans[:, 0] < spans[:, 1]
    arrow = arrow_type(pa, kind)
    if kind.kind == "M":
        with contextlib.suppress(pa.ArrowInvalid):  # It takes fewer spellings than Python, to the same values.
            return _texts(cells, spans, nulls | NULLS, trimmed=True).cast(arrow), {}
    if nulls:
        valid &= ~null_rows(_texts(cells, spans, nulls, trimmed=True))
    if kind.kind in "iuf":
        values, plain = notation.plain_numbers(cells, spans, kind)
    else:
        values = np.zeros(len(spans), f"i{arrow.bit_width // 8}" if kind.kind == "M" else kind)
        plain = np.zeros(len(spans), bool)
    refused = {}
    if len(others := np.flatnonzero(valid & ~plain)):
        spellings = _texts(cells, spans[others], frozenset()).dictionary_encode()
        picks, distinct = np.frombuffer(spellings.indices.buffers()[1], np.int32, len(others)), spellings.dictionary
        found, is_valid, is_refused = (np.zeros(len(distinct), dtype) for dtype in (values.dtype, bool, bool))
        for at, cell in enumerate(spelled := distinct.to_pylist()):
            try:
                if (value := notation.value(cell.strip(), kind, asked)) is not None:
                    found[at], is_valid[at] = value, True
            except ValueError:
                is_refused[at] = True
        values[others], valid[others] = found[picks], is_valid[picks]
        refused = {others.item(at): spelled[picks[at]] for at in np.flatnonzero(is_refused[picks]).tolist()}
    data = np.packbits(values, bitorder="little") if kind.kind == "b" else values
    validity = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(arrow, len(spans), [validity, pa.py_buffer(data)]), refused


def _misfit(cell: str, name: str, kind: np.dtype[Any], notation: Notation, asked: bool, line: int) -> str:
    """Says why a cell is not of its column's type, and which options settle that."""
    start, as_text = f'column "{name}" holds {cell[:40]!r}, which', f'types={{"{name}": "str"}}'
    ways, number = readings(cell := cell.strip()), notation.number(cell, asked)
    if kind.kind == "M":
        return f"{start} is not {kind.name} in ISO 8601, such as 2024-01-31. Pass {as_text}, or a finer unit."
    if not ways or kind.kind == "b":
        header = f" If the rows start below it, pass header={line}, and perhaps names=." if line <= _FIRST_LINES else ""
        return f"{start} is not {kind.name}. Pass null_values=[{cell[:40]!r}] if it is no value, or {as_text}.{header}"
    if number is None and (notation.decimal or len(set(ways.values())) > 1):
        meanings = " and ".join(f'{value} with decimal="{mark}"' for mark, value in ways.items())
        unlike = f', unlike the cells that show "{notation.decimal}"' if notation.decimal else ""
        return f"{start} is {meanings}{unlike}. Pass the mark that is meant, or {as_text} for a list or a code."
    as_float = f'types={{"{name}": "float64"}}'
    if number is None or (" " in cell and not asked):
        mark, value = next(iter(ways.items()))
        fix = as_float if " " in cell else f'decimal="{mark}"'
        return f"{start} may be a list or the number {value}. Pass {as_text} to keep it, or {fix} for the number."
    if not asked and is_lossy(cell, number, kind):
        start += f" would not stay the same as {kind.name}, the type of the rows that were sampled."
        return f"{start} Pass {as_text} to keep it, or {as_float} to convert it all the same."
    return f"{start} is not {kind.name}. Pass {as_float}, or {as_text} to keep every digit."
