"""JSON Lines: settles the types of the columns, and parses rows into them.

Arrow parses a chunk in one call. Where it refuses one, or a column holds Python objects, `json` parses each row.
A row that `json` refuses is offered to Arrow alone, so no row depends on which others share its chunk.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.formats.arrow import Complaints, pyarrow, to_columns
from stoker.formats.text import tables
from stoker.formats.text.framing import Syntax
from stoker.formats.text.kinds import (
    BOOL,
    FLOAT,
    INT,
    OBJECT,
    TEXT,
    Kind,
    arrow_type,
    fill_for,
    kind_of_fill,
    mostly,
    spelled,
)
from stoker.formats.text.lines import Lines, Origin, not_text
from stoker.formats.text.stream import PIECE_BYTES, Place
from stoker.runtime import nests
from stoker.runtime.chunk import Block, Chunk, Columns, Rows
from stoker.runtime.frozen import frozen
from stoker.storage.files import Files

NESTING = 100
MOST_KEYS = 10_000
_MOST_FIELDS = 256  # An object with more keys than this is a table of its own, not a record.
_SYNTAX = Syntax(skips_blank=True)
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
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

    @staticmethod
    def of(
        files: Files, encoding: str | None, columns: Sequence[str] | None, types: Mapping[str, Kind], fill_nulls: Any
    ) -> JsonLines:
        pyarrow("pyarrow.json", "Reading JSON Lines")
        records = []
        for _, rows in tables.sample(files, lambda number: (_SYNTAX, Place(encoding=encoding))):
            for row in rows:
                try:
                    records.append(_record(row))
                except _Refusal:
                    continue
        fields = _by_key(records)
        if columns is None and len(fields) > MOST_KEYS:  # Each would be a column, with a place in every row.
            raise DataError(
                f"{files.paths[0]}: the first rows have {len(fields):,} different keys; the limit is {MOST_KEYS:,}. "
                "Choose some with columns=, or use read_text(paths).map(json.loads).",
                files.paths[0],
            )
        found = list(dict.fromkeys([*fields, *types]))
        kinds = {
            name: types[name] if name in types else _kind_of(fields.get(name, []), fill_for(fill_nulls, name))
            for name in tables.chosen(found if records else list(columns or found), columns, {}, files.paths[0])
        }
        tables.check_table_fills(kinds if records else {}, fill_nulls)
        return JsonLines(encoding, kinds, fill_nulls, columns is not None)

    def begin(self, files: Files, number: int) -> tuple[Origin, Syntax, Place]:
        return Origin(files.paths[number]), _SYNTAX, Place(encoding=self.encoding)

    @functools.cached_property
    def in_python(self) -> bool:
        return not self.kinds or any(map(_is_object, self.kinds.values()))

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        return {name: arrow_type(pyarrow(), kind, True) for name, kind in self.kinds.items() if not _is_object(kind)}

    def parse(self, chunk: Chunk) -> tuple[Block, Complaints]:
        assert isinstance(chunk.block, Lines)
        rows = chunk.block.listed()
        if not chunk.failures and (table := self._by_arrow(rows)) is not None:
            return to_columns(tables.narrowed(table, self.kinds), self.fill_nulls)
        records, complaints = [], {}
        for number, row in enumerate(rows):
            try:
                records.append({} if number in chunk.failures else self._by_python(row))
            except _Refusal as refusal:
                records.append({})
                complaints[number] = str(refusal)
        if not self.kinds:
            return Rows(records), complaints
        columns, nulls = self._columns(records)
        return columns, nulls | complaints

    def _by_arrow(self, rows: list[bytes]) -> Any | None:
        if self.in_python:
            return None
        pa, reader, data = pyarrow(), pyarrow("pyarrow.json"), b"\n".join(rows)
        # Arrow would let a value span lines, and a line hold several. Neither can if each line looks like an object.
        if not _all_objects(data, len(rows)) and not _all_objects(
            data := b"\n".join(r.strip(b" \t") for r in rows), len(rows)
        ):
            return None
        if self.skips_others and any(_too_deep(row.decode("latin-1")) for row in rows if _many_brackets(row)):
            return None
        if (source := tables.arrow_input(data)) is None:
            return None
        try:
            table = reader.read_json(
                source,
                reader.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**31 - 1)),
                reader.ParseOptions(
                    explicit_schema=pa.schema(self._types),
                    unexpected_field_behavior="ignore" if self.skips_others else "error",
                ),
            )
        except pa.ArrowInvalid:
            return None
        return table if len(table) == len(rows) else None

    def _by_python(self, row: bytes) -> dict[str, Any]:
        try:
            # Arrow keeps the sign of -0 in a column of floats.
            record = _record(row.decode(), _signed if not self.in_python and _MINUS_ZERO.search(row) else None)
        except UnicodeDecodeError as error:
            raise _Refusal(not_text(error)) from None
        except _Refusal:
            if (table := self._by_arrow([row])) is None:
                raise
            record = table.to_pylist()[0]
        return self._fields(record, self.kinds, "")

    def _fields(self, record: dict[str, Any], kinds: dict[str, Kind], prefix: str) -> dict[str, Any]:
        if not self.skips_others and not record.keys() <= kinds.keys():
            key = prefix + next(key for key in record if key not in kinds).encode(errors="backslashreplace").decode()
            raise _Refusal(
                f'it has a key "{key}", which the rows that were sampled lack. Pass columns= to leave it out, or '
                "types= to add it."
            )
        return {name: self._fitted(record.get(name), kind, prefix + name) for name, kind in kinds.items()}

    def _fitted(self, value: Any, kind: Kind, name: str) -> Any:
        form = type(value)
        if value is None:
            return None
        if isinstance(kind, dict):
            if form is dict:
                return self._fields(value, kind, f"{name}.")
        elif isinstance(kind, list):
            if form is list:
                return (
                    value if _all_fit(value, kind[0]) else [self._fitted(item, kind[0], f"{name}[]") for item in value]
                )
        elif kind.kind == "O" or (form is bool and kind.kind == "b") or (form is float and kind.kind == "f"):
            return value
        elif form is str and kind.kind == "U":
            if not value.isascii() and _SURROGATE.search(value):
                raise _Refusal(
                    f'column "{name}" holds half of a surrogate pair, which is no text. Mend its \\u escape.'
                )
            return value
        elif form is int and kind.kind == "f":
            return float(str(value))  # It becomes infinite where it is too large, as any other number does.
        elif kind.kind in "iu" and _is_whole(value) and int(value) in _range_of(kind):
            return int(value)
        column = re.split(r"[.\[]", name)[0] if name not in self.kinds else name
        is_number = form in (int, float) and isinstance(kind, np.dtype) and kind.kind in "iu"
        fix = '"float64"' if is_number and column == name else '"object"'
        if is_number and name == f"{column}[]":
            fix = '["float64"]'
        raise _Refusal(
            f'column "{name}" holds {json.dumps(value)[:40]}, which is not {spelled(kind)}. Mend the row, or pass '
            f'types={{"{column}": {fix}}}.'
        )

    def _columns(self, records: list[dict[str, Any]]) -> tuple[Columns, Complaints]:
        pa = pyarrow()
        nest: dict[str, Any] = {}
        complaints: Complaints = {}
        if self._types:
            table = pa.table({name: pa.array([r.get(name) for r in records], t) for name, t in self._types.items()})
            typed, complaints = to_columns(tables.narrowed(table, self.kinds), self.fill_nulls)
            nest = typed.layout.build(typed.leaves)
        for name in (name for name in self.kinds if name not in self._types):
            nest[name] = values = np.fromiter((record.get(name) for record in records), object, len(records))
            fill = fill_for(self.fill_nulls, name)
            has_fill = name in self.fill_nulls if isinstance(self.fill_nulls, Mapping) else fill is not None
            for row in (row for row, value in enumerate(values) if value is None):
                values[row] = nests.snapshot(fill)
                if not has_fill:
                    complaints.setdefault(
                        row,
                        f'column "{name}" is null. Pass fill_nulls={{"{name}": ...}}, or leave it out with columns=.',
                    )
        return Columns(*nests.flatten({name: nest[name] for name in self.kinds})), complaints


def _is_object(kind: Kind) -> bool:
    return isinstance(kind, np.dtype) and kind.kind == "O"


@functools.cache
def _range_of(kind: np.dtype[Any]) -> range:
    return range(np.iinfo(kind).min, np.iinfo(kind).max + 1)


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53)


def _all_fit(values: list[Any], kind: Kind) -> bool:
    """A shortcut for long lists of numbers."""
    if not isinstance(kind, np.dtype) or kind.kind not in "iuf":
        return False
    forms = set(map(type, values))
    if kind.kind == "f":
        return forms == {float}
    return forms == {int} and min(values) in _range_of(kind) and max(values) in _range_of(kind)


def _all_objects(data: bytes, count: int) -> bool:
    return data.startswith(b"{") and data.endswith(b"}") and data.count(b"}\n{") == count - 1


def _many_brackets(row: bytes) -> bool:
    return len(row) > NESTING and row.count(b"[") + row.count(b"{") > NESTING


def _too_deep(text: str) -> bool:
    """Where a parser runs out of stack depends on its caller. A fixed limit refuses the same rows everywhere."""
    codes = np.frombuffer(_STRING.sub("", text).encode(), np.uint8) | 32  # which makes [ and ] into { and }
    depth = 0
    for part in np.array_split(codes, 1 + len(codes) // PIECE_BYTES):
        depths = depth + np.cumsum(np.where(part[(part == ord("{")) | (part == ord("}"))] == ord("{"), 1, -1))
        if depths.max(initial=0) > NESTING:
            return True
        depth = depths[-1] if len(depths) else depth
    return False


def _signed(digits: str) -> int | float:
    return -0.0 if digits == "-0" else int(digits)


def _record(text: str, parse_int: Callable[[str], Any] | None = None) -> dict[str, Any]:
    if len(text) > NESTING and text.count("[") + text.count("{") > NESTING and _too_deep(text):
        raise _Refusal(f"its arrays and objects nest deeper than the limit of {NESTING}.")
    try:  # Files that were joined end to end keep their byte-order marks.
        record = json.loads(text.removeprefix("\ufeff"), parse_int=parse_int)
    except json.JSONDecodeError as error:
        whole = text.strip() in ("[", "{") or text.lstrip().startswith("[")
        advice = "If the file is one JSON document, use stoker.load." if whole else "Each line must be one object."
        raise _Refusal(f"it is not valid JSON ({error.msg}, at column {error.colno}). {advice}") from None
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
        return kind_of_fill(fill, OBJECT)
    has_floats = float in forms
    forms[int] += forms.pop(float, 0)
    form, count = forms.most_common(1)[0]
    if not mostly(count, forms.total() - count):
        return OBJECT
    values = [value for value in values if type(value) is form] if len(forms) > 1 or None in values else values
    if form is int:
        fits = has_floats or (min(values) in _range_of(INT) and max(values) in _range_of(INT))
        unsigned = np.dtype(np.uint64)
        if not fits:
            return unsigned if min(values) >= 0 and max(values) in _range_of(unsigned) else OBJECT
        return FLOAT if has_floats else INT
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
