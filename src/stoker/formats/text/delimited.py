"""CSV and its kin: settles the types of the columns, and parses rows into them.

Arrow parses a chunk in one call. Where it refuses one, Python goes through the cells, and finds the rows that are to
blame. Python takes all that Arrow takes, to the same value, so no row depends on which others share its chunk.
"""

from __future__ import annotations

import codecs
import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.formats.arrow import Complaints, integers, pyarrow, strings, to_columns
from stoker.formats.text import tables
from stoker.formats.text.cells import BOOLEANS, NULLS, Tally, converter, readings
from stoker.formats.text.dialect import Dialect, Options, find_dialect, two_readings
from stoker.formats.text.framing import Syntax
from stoker.formats.text.kinds import TEXT, arrow_type, fill_for, kind_of_fill
from stoker.formats.text.lines import END, Lines, Origin, not_text
from stoker.formats.text.stream import Place
from stoker.runtime.chunk import ORDINAL, SPLIT, Block, Chunk, Rows
from stoker.runtime.frozen import frozen
from stoker.storage.files import Files

_REFUSED: Any = object()
_SPELLINGS = [(form(word), value) for word, value in BOOLEANS.items() for form in (str.lower, str.upper, str.title)]
_FIRST_LINES = 10
_PARTS = 16


@frozen
class Delimited:
    options: Options
    kinds: dict[str, np.dtype[Any]]
    fill_nulls: Any
    empty_is_null: frozenset[str]  # the columns of text in which an empty cell is not the empty string
    in_python: bool  # the sample has rows that Arrow cannot parse

    @staticmethod
    def of(files: Files, options: Options, types: Mapping[str, Any], fill_nulls: Any) -> Delimited:
        pyarrow("pyarrow.csv", "Reading CSV")
        tallies: dict[str, Tally] = collections.defaultdict(Tally)
        dialects: dict[int, Dialect] = {}

        def begin(number: int) -> tuple[Syntax, Place]:
            if not (found := find_dialect(files, number, options)):
                raise DataError("it is empty")
            dialects[number] = found[0]
            return found[0].syntax, found[1]

        in_python = False
        for number, rows in tables.sample(files, begin):
            syntax, marks, names, widths = dialects[number]
            in_python |= syntax.padded and syntax.quoted and any('"' in row for row in rows)
            split = [cells for cells in map(syntax.cells, rows) if len(cells) in widths]
            for name, cells in zip(names, _transposed(split, len(names)), strict=True):
                if name is not None:
                    wanted = options.reads(name) and name not in types
                    tallies[name].add(cells if wanted else (), marks, options.null_values)
        where = files.paths[min(dialects, default=0)]
        found = {name: tallies[name].kind() for name in tables.chosen(list(tallies), options.columns, types, where)}
        kinds: dict[str, Any] = {
            name: types.get(name, kind_of_fill(fill_for(fill_nulls, name), TEXT) if kind is None else kind)
            for name, kind in found.items()
        }
        tables.check_table_fills(kinds if dialects else {}, fill_nulls)
        empty_is_null = frozenset(
            name
            for name, kind in kinds.items()
            if kind is TEXT
            and (isinstance(fill_for(fill_nulls, name), str) or (found[name] is None and name not in types))
        )
        in_python |= any(kind is not TEXT and not tallies[name].plain for name, kind in kinds.items())
        return Delimited(options, kinds, fill_nulls, empty_is_null, in_python)

    def begin(self, files: Files, number: int) -> tuple[Origin, Syntax, Place]:
        path = files.paths[number]
        if not (found := find_dialect(files, number, self.options)):
            return Origin(path), Syntax(), Place(END)
        dialect, start = found
        others = [name for name in dialect.names if name is not None and name not in self.kinds]
        if others and self.options.columns is None:
            raise DataError(
                f'{path}: has a column "{others[0]}", which the files that were sampled lack. Pass columns= to say '
                f"which to read: they have {list(self.kinds)[:50]}.",
                path,
            )
        return Origin(path, dialect), dialect.syntax, start

    def parse(self, chunk: Chunk) -> tuple[Block, Complaints]:
        pa, block = pyarrow(), chunk.block
        assert isinstance(block, Lines)
        if not self.kinds:
            return Rows([None] * len(chunk)), {}
        groups: dict[Dialect | None, list[int]] = {}
        for split, origin in block.origins.items():
            groups.setdefault(origin.dialect, []).append(split)
        places = [np.flatnonzero(np.isin(chunk.tags[:, SPLIT], splits)) for splits in groups.values()]
        parts = []
        complaints: Complaints = {}
        for dialect, within in zip(groups, places, strict=True):
            if len(within):
                table, found = self._table(chunk if len(groups) == 1 else chunk.take(within), dialect)
                parts.append(table)
                complaints |= {within.item(row): why for row, why in found.items()}
        table = pa.concat_tables(parts).take(integers(np.argsort(np.concatenate(places)))) if parts[1:] else parts[0]
        columns, nulls = to_columns(tables.narrowed(self._with_null_texts(table), self.kinds), self.fill_nulls)
        return columns, nulls | complaints

    def _table(self, chunk: Chunk, dialect: Dialect | None) -> tuple[Any, Complaints]:
        assert isinstance(chunk.block, Lines)
        if dialect is None:  # The file was refused as a whole.
            return pyarrow().table({name: pyarrow().nulls(len(chunk), kind) for name, kind in self._types.items()}), {}
        count = len(chunk)
        table = None if chunk.failures else self._by_arrow(chunk.block.text(), count, dialect)
        if table is not None:
            return table, {}
        if self.in_python or count <= 2 * _PARTS:
            return self._by_python(chunk.block.listed(), chunk, dialect)
        # A few bad rows should not cost all the others their speed.
        size = -(-count // _PARTS)
        parts = {at: self._table(chunk.take(slice(at, at + size)), dialect) for at in range(0, count, size)}
        complaints = {at + row: why for at, (_, found) in parts.items() for row, why in found.items()}
        return pyarrow().concat_tables(table for table, _ in parts.values()), complaints

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        return {name: arrow_type(pyarrow(), kind, wide=True) for name, kind in self.kinds.items()}

    def _by_arrow(self, data: bytes, count: int, dialect: Dialect) -> Any | None:
        pa, csv = pyarrow(), pyarrow("pyarrow.csv")
        syntax, marks, names, widths = dialect
        if syntax.padded:
            if syntax.quoted and b'"' in data:
                return None
            data = data.lstrip(b" ")
            for before in (syntax.delimiter.encode(), b"\n"):
                while before + b" " in data:
                    data = data.replace(before + b" " * 16, before).replace(before + b" ", before)
        if data.startswith(codecs.BOM_UTF8) or (source := tables.arrow_input(data)) is None:
            return None
        if not marks.decimal and not marks.lean and b"." in data and any(k.kind == "f" for k in self.kinds.values()):
            return None
        labels = [name or f"\0{place}" for place, name in enumerate(names[: widths[0]])]
        unnamed = {label: pa.null() for label, name in zip(labels, names, strict=False) if name is None}
        types = self._types | ({} if self.options.columns else unnamed)
        try:
            table = csv.read_csv(
                source,
                csv.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**31 - 1), column_names=labels),
                csv.ParseOptions(delimiter=syntax.delimiter, quote_char=syntax.quoted and '"', newlines_in_values=True),
                csv.ConvertOptions(
                    check_utf8=False,
                    column_types=types,
                    null_values=[*NULLS, *self.options.null_values],
                    true_values=[word for word, value in _SPELLINGS if value],
                    false_values=[word for word, value in _SPELLINGS if not value],
                    decimal_point=marks.decimal or ".",
                    include_columns=list(types),
                    include_missing_columns=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        return table.select(list(self._types)) if len(table) == count else None

    def _by_python(self, rows: list[bytes], chunk: Chunk, dialect: Dialect) -> tuple[Any, Complaints]:
        pa, names = pyarrow(), dialect.names
        complaints: Complaints = {}
        split = []
        for number, row in enumerate(rows):
            cells = [""] * len(names)
            try:
                if number not in chunk.failures:
                    found = dialect.syntax.cells(row.decode())
                    if len(found) in dialect.widths:
                        cells = found
                    else:
                        complaints[number] = _miscounted(len(found), dialect)
            except UnicodeDecodeError as error:
                complaints[number] = not_text(error)
            split.append(cells)
        columns = {}
        for place, (name, column) in enumerate(zip(names, _transposed(split, len(names)), strict=True)):
            if name in self.kinds:
                columns[name], refused = self._column(column, name, dialect)
                for number in refused:
                    why = self._misfit(column[number], name, dialect, chunk.tags.item(number, ORDINAL))
                    complaints.setdefault(number, why)
            elif name is None and not self.options.columns:
                for number, cell in enumerate(column):
                    if cell.strip() not in NULLS and cell not in self.options.null_values:
                        why = f"cell {place + 1} holds {cell[:40]!r}, but has no name. Pass columns= or names=."
                        complaints.setdefault(number, why)
        arrays = {name: columns.get(name, pa.nulls(len(rows), kind)) for name, kind in self._types.items()}
        return pa.table(arrays), complaints

    def _column(self, cells: Sequence[str], name: str, dialect: Dialect) -> tuple[Any, list[int]]:
        pa, kind, arrow = pyarrow(), self.kinds[name], self._types[name]
        if kind.kind == "U":
            return pa.array(cells, arrow), []
        convert, nulls = converter(kind, dialect.marks), self.options.null_values
        known = {cell: None if cell in nulls else _converted(cell, convert, arrow, nulls) for cell in set(cells)}
        values = [known[cell] for cell in cells]
        refused = [row for row, value in enumerate(values) if value is _REFUSED]
        for row in refused:
            values[row] = None
        return pa.array(values, arrow), refused

    def _misfit(self, cell: str, name: str, dialect: Dialect, line: int) -> str:
        kind, ways = self.kinds[name], readings(cell.strip())
        start = f'column "{name}" holds {cell[:40]!r}, which is not {kind.name}'
        if kind.kind == "M":
            return f'{start} in ISO 8601, such as 2024-01-31. Pass types={{"{name}": "str"}}, or a finer unit.'
        if not dialect.marks.decimal and len(set(ways.values())) > 1:
            return f'column "{name}" {two_readings(cell.strip())}'
        if kind.kind != "b" and ways and dialect.marks.decimal and dialect.marks.decimal not in ways:
            return (
                f'{start} with decimal="{dialect.marks.decimal}". Mend the cell, or pass decimal="{next(iter(ways))}".'
            )
        if ways:
            return f'{start}. Pass types={{"{name}": "float64"}}.'
        header = f" If this line is the header, pass header={line}." * (line <= _FIRST_LINES)
        return f'{start}. Pass null_values=[{cell[:40]!r}] if it means no value, or types={{"{name}": "str"}}.{header}'

    def _with_null_texts(self, table: Any) -> Any:
        for place, (name, kind) in enumerate(self.kinds.items()):
            if kind.kind == "U" and (
                nulls := self.options.null_values | ({""} if name in self.empty_is_null else set())
            ):
                pa, compute = pyarrow(), pyarrow("pyarrow.compute")
                is_null = compute.is_in(table[name], strings(nulls))
                table = table.set_column(
                    place, name, compute.if_else(is_null, pa.nulls(len(table), pa.string()), table[name])
                )
        return table


def _transposed(rows: list[list[str]], width: int) -> list[Sequence[str]]:
    padded = [cells if len(cells) == width else cells + [""] * (width - len(cells)) for cells in rows]
    return list(zip(*padded, strict=True)) or [()] * width


def _converted(cell: str, convert: Callable[[str], Any], arrow: Any, nulls: frozenset[str]) -> Any:
    try:
        return convert(cell.strip())
    except ValueError:
        pa = pyarrow()
    if not readings(cell.strip()):  # Arrow knows a few more spellings, such as 0x1F.
        try:
            value = pa.scalar(cell.strip(" \t")).cast(arrow)
            return value.value if pa.types.is_temporal(arrow) else value.as_py()
        except pa.ArrowInvalid:
            pass
    return None if cell.strip() in nulls else _REFUSED


def _miscounted(count: int, dialect: Dialect) -> str:
    delimiter, wanted = dialect.syntax.delimiter, dialect.widths[0]
    return (
        f"it has {count} cell{'s' * (count != 1)}, but the header has {wanted}. Mend the row, and quote any cell that "
        f"holds {delimiter!r}. If the file is laid out in another way, pass delimiter= or header=."
    )
