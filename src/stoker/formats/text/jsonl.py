"""JSON Lines: settles the types of the columns, and parses rows into them.

Arrow parses a chunk in one call. Where it refuses one, or a column holds Python objects, `json` parses each row.
A row that `json` refuses is offered to Arrow alone, so no row depends on which others share its chunk.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.core import nests
from stoker.core.chunk import SPLIT, Block, Chunk, Columns, Rows
from stoker.core.frozen import frozen
from stoker.core.ragged import Array
from stoker.errors import DataError
from stoker.formats.arrow import Complaints, TableConverter, pyarrow
from stoker.formats.encoding import bad_bytes
from stoker.formats.file_source import PackedFiles
from stoker.formats.loading.json_depth import TOO_DEEP, too_deep
from stoker.formats.partitions import NO_FOLDERS, FolderColumns
from stoker.formats.text import tables
from stoker.formats.text.framing import RowKind, Syntax
from stoker.formats.text.head import read_head
from stoker.formats.text.kinds import BOOL, FLOAT, INT, OBJECT, TEXT, Kind, arrow_type, fill_for, mostly, spelled
from stoker.formats.text.lines import FileLayout, Lines

MOST_KEYS = 10_000
_MOST_FIELDS = 256  # An object with more keys than this is a table of its own, not a record.
_SYNTAX = Syntax(skipped=(RowKind.EMPTY, RowKind.SPACES))
_HEAD_BYTES = 512
_AS_WRITTEN = ' Lists and objects stay as written if their column has "object" in types=.'
_MINUS_ZERO = re.compile(rb"-0[\s,\]}]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class _Refusal(Exception):
    """Why a row has no value."""


@frozen
class JsonLines:
    encoding: str | None
    kinds: dict[str, Kind]
    fill_nulls: Any
    skips_others: bool  # keys that are not among the columns
    asked: frozenset[str] = frozenset()  # the columns to which the user gave an object's fields, or float64
    folders: FolderColumns = NO_FOLDERS

    call = "read_jsonl"

    @staticmethod
    def of(
        files: PackedFiles,
        encoding: str | None,
        columns: Sequence[str] | None,
        types: Mapping[str, Kind],
        fill_nulls: Any,
        folders: FolderColumns,
    ) -> JsonLines:
        pyarrow("pyarrow.json", "Reading JSON Lines")
        records = []
        for _, rows in tables.sample(files, lambda number: _layout(files, number, encoding)):
            for row in rows:
                with contextlib.suppress(_Refusal):
                    records.append(_record(row))
        fields = _by_key(records)
        if columns is None and len(fields) > MOST_KEYS:  # Each would be a column, with a place in every row.
            raise DataError(
                f"{files.paths[0]}: the first rows have {len(fields):,} different keys; the limit is {MOST_KEYS:,}. "
                "Choose some with columns=, or use read_text(paths).map(json.loads).",
                files.paths[0],
            )
        added = [name for name in (*types, *(() if records else columns or ())) if name not in folders.values]
        found: dict[str, Kind | None] = dict.fromkeys([*fields, *added])
        for name in fields.keys() & (columns or fields) - types.keys():
            if any(value is not None for value in fields[name]):
                found[name] = _kind_of(fields[name], fill_for(fill_nulls, name))
        kinds = tables.settled(found, columns, types, fill_nulls, folders, OBJECT, files.paths[0])
        tables.check_table_fills(kinds if records else {}, fill_nulls)
        asked = frozenset(name for name, kind in types.items() if _has_fields(kind) or "float64" in spelled(kind))
        return JsonLines(encoding, kinds, fill_nulls, columns is not None, asked, folders)

    def begin(self, files: PackedFiles, number: int) -> FileLayout:
        return _layout(files, number, self.encoding)

    @functools.cached_property
    def in_python(self) -> bool:
        return not self.kinds or any(map(_is_object, self.kinds.values()))

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        return {name: arrow_type(pyarrow(), kind, True) for name, kind in self.kinds.items() if not _is_object(kind)}

    @functools.cached_property
    def _nulls_for_folders(self) -> list[re.Pattern[bytes]]:
        """They match a null for a folder's key, or any escaped one. Arrow would not tell it from a missing key."""
        starts = f'"(?:{"|".join(map(re.escape, self.folders.values))})', r'\\.[^"\\]*+'  # As one, ten times slower.
        return [re.compile(rf'{start}"\s*:\s*null'.encode(errors="surrogatepass")) for start in starts]

    def parse(self, chunk: Chunk) -> tuple[Block, Complaints]:
        assert isinstance(chunk.block, Lines)
        rows, paths, files = chunk.block.listed(), chunk.block.paths(), chunk.tags[:, SPLIT]
        if not chunk.failures and (table := self._by_arrow(rows)) is not None:
            return self._converted(table, paths, files, lambda key: True)
        records, complaints = [], {}
        for number, row in enumerate(rows):
            try:
                records.append({} if number in chunk.failures else self._by_python(row))
            except _Refusal as refusal:
                records.append({})
                complaints[number] = str(refusal)
        if not self.kinds:
            return Rows(records), complaints
        columns, nulls = self._columns(records, paths, files)
        return columns, nulls | complaints

    def _by_arrow(self, rows: list[bytes]) -> Any | None:
        if self.in_python:
            return None
        pa, reader, data = pyarrow(), pyarrow("pyarrow.json"), b"\n".join(rows)
        # Arrow would let a value span lines, and a line hold several. Neither can if each line looks like an object.
        if not _all_objects(data, len(rows)):
            data = b"\n".join(row.strip(b" \t") for row in rows)
            if not _all_objects(data, len(rows)):
                return None
        if self.folders.values and b"null" in data and any(null.search(data) for null in self._nulls_for_folders):
            return None
        if bad_bytes(data) or (self.skips_others and any(map(too_deep, rows))):  # Arrow checks only what it reads.
            return None
        # An Arrow thread may be the last to let go of it. If Python owned it, that could abort a process at exit.
        buffer = pa.allocate_buffer(len(data))
        memoryview(buffer).cast("B")[:] = data
        # Arrow ignores unknown keys at every depth or at none, and those within an object that is read must show.
        found = [name for name, kind in self.kinds.items() if name not in self.asked and _has_fields(kind)]
        others = "error" if not self.skips_others else "infer" if found else "ignore"
        try:
            table = reader.read_json(
                pa.BufferReader(buffer),
                reader.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**31 - 1)),
                reader.ParseOptions(explicit_schema=pa.schema(self._types), unexpected_field_behavior=others),
            ).select(list(self._types))
        except pa.ArrowInvalid:
            return None
        is_sound = len(table) == len(rows) and table.schema.types == list(self._types.values())
        return table if is_sound and not any(map(_has_huge_floats, table.columns)) else None

    @functools.cached_property
    def _converter(self) -> TableConverter:
        schema = pyarrow().schema({name: arrow_type(pyarrow(), self.kinds[name]) for name in self._types})
        return TableConverter(schema, self.fill_nulls)

    def _converted(
        self, table: Any, paths: Mapping[int, str], files: Array, lacking: Callable[[str], Array | bool]
    ) -> tuple[Columns, Complaints]:
        schema = self._converter.arrow_schema
        table = table if table.schema == schema else table.cast(schema)
        table, misfits = self.folders.added_to(table, paths, files, lacking)
        columns, nulls = self._converter.convert(table)
        return columns, self.folders.explained(nulls, paths, files, _AS_WRITTEN) | misfits

    def _by_python(self, row: bytes) -> dict[str, Any]:
        try:
            # Arrow keeps the sign of -0 in a column of floats.
            record = _record(row, _signed if not self.in_python and _MINUS_ZERO.search(row) else None)
        except _Refusal:
            if (table := self._by_arrow([row])) is None:
                raise
            record = {name: value for name, value in table.to_pylist()[0].items() if value is not None}
        if not self.skips_others:
            _check_keys(record, self.kinds, "")
        return {key: self._fitted(record[key], kind, key, key) for key, kind in self.kinds.items() if key in record}

    def _fitted(self, value: Any, kind: Kind, name: str, column: str) -> Any:
        """Returns a value within `column` as its type holds it. `name` is its whole path, as in `meta.scores[]`."""
        form = type(value)
        if value is None:
            return None
        if isinstance(kind, dict):
            if form is dict:
                if not (self.skips_others and column in self.asked):
                    _check_keys(value, kind, f"{name}.")
                return {key: self._fitted(value.get(key), own, f"{name}.{key}", column) for key, own in kind.items()}
        elif isinstance(kind, list):
            if form is list and _all_fit(value, kind[0]):
                return value
            if form is list:
                return [self._fitted(item, kind[0], f"{name}[]", column) for item in value]
        elif kind.kind == "O" or (form is bool and kind.kind == "b"):
            return value
        elif form is str and kind.kind == "U":
            if not value.isascii() and _SURROGATE.search(value):
                raise _Refusal(f'column "{name}" holds half of a surrogate pair. Mend its \\u escape.')
            return value
        elif form in (int, float) and kind.kind == "f":
            is_held = form is float or kind != FLOAT or column in self.asked or _is_double(value)
            if is_held and (abs(value) <= float(np.finfo(kind).max) or not abs(value) < math.inf):
                return float(value)
        elif kind.kind in "iu" and _is_whole(value) and int(value) in _range_of(kind):
            return int(value)
        is_number = form in (int, float) and isinstance(kind, np.dtype) and kind.kind in "iu"
        wider = {column: '"float64"', f"{column}[]": '["float64"]'}.get(name) if is_number else None
        rounding = f' types={{"{column}": {wider}}}, or to keep every digit' if wider else ""
        raise _Refusal(
            f'column "{name}" holds {json.dumps(value)[:40]}, which is not {spelled(kind)}. Mend the row, or pass'
            f'{rounding} types={{"{column}": "object"}}.'
        )

    def _columns(
        self, records: list[dict[str, Any]], paths: Mapping[int, str], files: Array
    ) -> tuple[Columns, Complaints]:
        pa = pyarrow()
        nest: dict[str, Any] = {}
        complaints: Complaints = {}
        if self._types:
            table = pa.table({name: pa.array([r.get(name) for r in records], t) for name, t in self._types.items()})
            typed, complaints = self._converted(
                table, paths, files, lambda key: np.array([key not in r for r in records])
            )
            nest = typed.batch()
        for name in (name for name in self.kinds if name not in self._types):
            nest[name] = values = np.fromiter((record.get(name) for record in records), object, len(records))
            fill = fill_for(self.fill_nulls, name)
            has_fill = name in self.fill_nulls if isinstance(self.fill_nulls, Mapping) else fill is not None
            for row in (row for row, value in enumerate(values) if value is None):
                given = None if name in records[row] else self.folders.value(name, paths[files.item(row)])
                values[row] = nests.snapshot(fill) if given is None else given
                if given is None and not has_fill:
                    fix = f'Pass fill_nulls={{"{name}": ...}}, or leave it out with columns=.'
                    complaints.setdefault(row, f'column "{name}" is null. {fix}')
        return Columns.of(*nests.flatten({name: nest[name] for name in self.kinds})), complaints


def _layout(files: PackedFiles, number: int, encoding: str | None) -> FileLayout:
    return FileLayout(files.paths[number], _SYNTAX, read_head(files, number, encoding, _HEAD_BYTES).start)


def _check_keys(record: dict[str, Any], kinds: Mapping[str, Kind], prefix: str) -> None:
    if not record.keys() <= kinds.keys():
        key = prefix + next(key for key in record if key not in kinds).encode(errors="backslashreplace").decode()
        raise _Refusal(
            f'it has a key "{key}", which the rows that were sampled lack. Pass types= to add it, or columns= to '
            f"leave out its column.{_AS_WRITTEN if prefix else ''}"
        )


def _has_fields(kind: Kind) -> bool:
    return _has_fields(kind[0]) if isinstance(kind, list) else isinstance(kind, dict)


def _has_huge_floats(column: Any) -> bool:
    """Whether a column has a float so large that Arrow may have rounded an integer to it, which `json` would show."""
    pa = pyarrow()
    if pa.types.is_struct(column.type):
        return any(map(_has_huge_floats, column.flatten()))
    if pa.types.is_list(column.type):
        return any(_has_huge_floats(pa.chunked_array([part.values])) for part in column.chunks)
    parts = [part for part in column.chunks if len(part)] if pa.types.is_floating(column.type) else []
    return any((np.abs(np.frombuffer(part.buffers()[1], FLOAT, len(part))) >= 2**53).any() for part in parts)


def _is_double(number: int) -> bool:
    return abs(number) < 2**1023 and float(number) == number


def _is_object(kind: Kind) -> bool:
    return isinstance(kind, np.dtype) and kind.kind == "O"


@functools.cache
def _range_of(kind: np.dtype[Any]) -> range:
    return range(np.iinfo(kind).min, np.iinfo(kind).max + 1)


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53)


def _all_fit(values: list[Any], kind: Kind) -> bool:
    """Whether a list is all numbers of this type, which spares a long one the check of each."""
    if not isinstance(kind, np.dtype) or kind.kind not in "iuf":
        return False
    forms = set(map(type, values))
    if kind.kind == "f":
        return forms == {float} and kind == FLOAT
    return forms == {int} and min(values) in _range_of(kind) and max(values) in _range_of(kind)


def _all_objects(data: bytes, count: int) -> bool:
    return data.startswith(b"{") and data.endswith(b"}") and data.count(b"}\n{") == count - 1


def _signed(digits: str) -> int | float:
    return -0.0 if digits == "-0" else int(digits)


def _record(row: bytes, parse_int: Callable[[str], Any] | None = None) -> dict[str, Any]:
    if too_deep(row):
        raise _Refusal(TOO_DEEP)
    try:  # Files that were joined end to end keep their byte-order marks.
        record = json.loads(text := row.decode().removeprefix("\ufeff"), parse_int=parse_int)
    except UnicodeDecodeError:
        raise _Refusal(bad_bytes(row)) from None
    except json.JSONDecodeError as error:
        whole = text.strip() in ("[", "{") or text.lstrip().startswith("[")
        advice = "If the file is one JSON document, use stoker.load." if whole else "Each line must be one object."
        raise _Refusal(
            bad_bytes(row) or f"it is not valid JSON ({error.msg}, at column {error.colno}). {advice}"
        ) from None
    except ValueError:
        raise _Refusal("it holds a number with thousands of digits. Write that as a string.") from None
    if not isinstance(record, dict):
        raise _Refusal(
            f"it holds {text.strip()[:40]!r}, which is not a JSON object. Use stoker.load for one JSON document, or "
            "read_text(paths).map(json.loads) for lines of other values."
        )
    return record


def _by_key(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    fields: dict[str, list[Any]] = {}
    for record in records:
        for key, value in record.items():
            fields.setdefault(key, []).append(value)
    return {key: values for key, values in fields.items() if not _SURROGATE.search(key)}  # Arrow cannot name those.


def _kind_of(values: list[Any], fill: Any) -> Kind:
    forms = Counter(map(type, values))
    del forms[type(None)]
    if not forms:
        return tables.kind_of_fill(fill, OBJECT)
    has_floats = float in forms
    forms[int] += forms.pop(float, 0)
    form, count = forms.most_common(1)[0]
    if not mostly(count, forms.total() - count):
        return OBJECT
    values = [value for value in values if type(value) is form]
    if form is int and has_floats:
        return FLOAT if all(map(_is_double, values)) else OBJECT
    if form is int:
        return next((kind for kind in (INT, np.dtype("u8")) if _all_fit(values, kind)), OBJECT)
    if form is list:
        items = _kind_of(list(itertools.chain.from_iterable(values)), None)
        return OBJECT if items is OBJECT or isinstance(items, dict) else [items]
    if form is dict:
        fields = _by_key(values)
        if not 0 < len(fields) <= _MOST_FIELDS:
            return OBJECT
        kinds = {key: _kind_of(field, fill_for(fill, key)) for key, field in fields.items()}
        return OBJECT if any(map(_is_object, kinds.values())) else kinds
    return BOOL if form is bool else TEXT
