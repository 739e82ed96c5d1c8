"""Turns Arrow tables into columns of NumPy arrays, and their nulls into fill values or failed rows."""

from __future__ import annotations

import decimal
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from stoker.errors import PipelineError
from stoker.extras import need
from stoker.runtime import nests, ragged
from stoker.runtime.chunk import Columns
from stoker.runtime.ragged import Array

# What is wrong with each row that has no value, such as 'column "age" is null. Pass fill_nulls= ...'.
Complaints = dict[int, str]

_NO_FILL: Any = object()


def pyarrow(module: str = "pyarrow", purpose: str = "Reading tables") -> Any:
    return need(module, "arrow", purpose)


def integers(values: Any) -> Any:
    """An Arrow array of int64. `pyarrow.array`, `scalar` and `to_numpy` would import pandas, if it is installed."""
    pa, values = pyarrow(), np.ascontiguousarray(values, np.int64)
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(values)])


def strings(values: Iterable[str]) -> Any:
    """As `integers`, for text."""
    pa, encoded = pyarrow(), [value.encode() for value in values]
    buffers = ragged.offsets_of(list(map(len, encoded))).astype(np.int32), b"".join(encoded)
    return pa.Array.from_buffers(pa.string(), len(encoded), [None, *map(pa.py_buffer, buffers)])


def to_columns(table: Any, fill_nulls: Any = None) -> tuple[Columns, Complaints]:
    """A dict of writable columns, for a Table or a RecordBatch with some rows. They may share its memory.

    `fill_nulls` is one value for every column that it fits, or a dict by column, nested for structs.
    """
    pa = pyarrow()
    fill = _NO_FILL if fill_nulls is None else fill_nulls
    complaints: Complaints = {}
    blocks, start = [], 0
    for batch in table.combine_chunks().to_batches() if isinstance(table, pa.Table) else [table]:
        nest, found = _Converter(pa).fields(batch.schema.names, batch.columns, fill, "")
        blocks.append(_block(nest))
        complaints |= {start + row: complaint for row, complaint in found.items()}
        start += len(batch)
    block = blocks[0].join(blocks[1:]) if blocks[1:] else blocks[0]
    assert isinstance(block, Columns)
    return block, complaints


def _block(nest: dict[str, Any]) -> Columns:
    """Walking and measuring a wide table as a general nest would cost as much as converting it."""
    leaves = list(nest.values())
    if all(type(leaf) is np.ndarray and not leaf.dtype.hasobject for leaf in leaves):
        return Columns(nests.Layout.of_dict(list(nest)), leaves, sum(leaf.nbytes for leaf in leaves))
    return Columns(*nests.flatten(nest))


def check_fills(schema: Any, fill_nulls: Any) -> None:
    """Refuses a dict that names no column, or gives one a value that does not fit it."""
    if isinstance(fill_nulls, Mapping):
        pa = pyarrow()
        empty = [pa.nulls(0, field.type) for field in schema]
        _Converter(pa, checking=True).fields(schema.names, empty, fill_nulls, "")


class _Converter:
    """Each method gives a nest of columns, and the complaints by row."""

    def __init__(self, pa: Any, checking: bool = False) -> None:
        self._pa, self._checking = pa, checking

    def fields(self, names: list[str], arrays: list[Any], fill: Any, prefix: str) -> tuple[Any, Complaints]:
        by_name = isinstance(fill, Mapping)
        if self._checking and by_name and (unknown := [name for name in fill if name not in names]):
            raise PipelineError(f'fill_nulls names "{prefix}{unknown[0]}", which is not among the columns {names}.')
        nest: dict[str, Any] = {}
        complaints: Complaints = {}
        for name, array in zip(names, arrays, strict=True):
            nest[name], found = self._convert(array, fill.get(name, _NO_FILL) if by_name else fill, prefix + name)
            if found:
                complaints = found | complaints
        return nest, complaints

    def _convert(self, array: Any, fill: Any, name: str) -> tuple[Any, Complaints]:
        pa, kind = self._pa, array.type
        if (dtype := _dtype_of(pa, kind)) is not None:
            return self._filled(array, _numbers(array, kind, dtype), fill, name)
        if isinstance(kind, pa.FixedShapeTensorType):
            flat, complaints = self._convert(array.storage, fill, name)
            axes = (0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape))))
            return np.ascontiguousarray(flat.reshape(len(flat), *kind.shape).transpose(axes)), complaints
        if isinstance(kind, pa.BaseExtensionType):
            return self._convert(array.storage, fill, name)
        if pa.types.is_dictionary(kind):
            return self._convert(array.dictionary_decode(), fill, name)
        if pa.types.is_struct(kind) and kind.num_fields:
            return self.fields([field.name for field in kind], array.flatten(), fill, f"{name}.")
        if pa.types.is_fixed_size_list(kind):
            return self._fixed_lists(array, fill, name)
        if pa.types.is_map(kind):
            entry = pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])
            return self._lists(array.view(pa.list_(entry)), fill, name)
        if isinstance(kind, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType):
            return self._lists(array, fill, name)
        values, invalid = self._objects(array, fill, name)
        values, complaints = self._filled(array, values, fill, name)
        return values, complaints | invalid

    def _objects(self, array: Any, fill: Any, name: str) -> tuple[Array, Complaints]:
        pa = self._pa
        if pa.types.is_null(array.type):  # It has no type of its own, so it takes that of the fill.
            return np.zeros(len(array), type(fill) if isinstance(fill, int | float | np.number) else object), {}
        if array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            try:
                return np.fromiter(array.to_pylist(), object, len(array)), {}
            except (pa.ArrowException, UnicodeDecodeError):
                pass  # The loop finds the rows that are to blame.
        values, complaints = np.empty(len(array), object), {}
        for row, scalar in enumerate(array):
            try:
                values[row] = scalar.as_py()
            except UnicodeDecodeError as error:
                complaints[row] = f'column "{name}" is not UTF-8 ({error.reason}). Write the column as binary.'
        return values, complaints

    def _filled(self, array: Any, values: Array, fill: Any, name: str) -> tuple[Array, Complaints]:
        if not array.null_count and not self._checking:
            return values, {}
        value = _fitted(self._pa, fill, array.type, values.dtype)
        if value is _NO_FILL and fill is not _NO_FILL and self._checking:
            raise PipelineError(f'fill_nulls gives {fill!r} for column "{name}", which holds {array.type}.')
        nulls = _nulls(array)
        if value is _NO_FILL:
            return values, _complain(nulls, name, fill, array.type)
        values = values.copy()  # Arrow lets columns of nulls share one buffer.
        values[nulls] = value
        return values, {}

    def _lists(self, array: Any, fill: Any, name: str) -> tuple[Any, Complaints]:
        """With any fill, a null list is empty. A list of structs becomes a dict of lists."""
        is_view = hasattr(array, "sizes")
        lengths: Any = _whole(array.sizes) if is_view else np.diff(_whole(array.offsets)) if len(array) else []
        complaints: Complaints = {}
        if array.null_count:
            nulls = _nulls(array)
            lengths = np.where(nulls, 0, lengths)
            complaints = _complain(nulls, name, fill, array.type) if fill is _NO_FILL else {}
        offsets = ragged.offsets_of(lengths)
        flat = array.flatten()
        spent = isinstance(fill, list | tuple) and not fill and not hasattr(flat, "offsets")  # It fills only lists.
        items, found = self._convert(flat, _NO_FILL if spent else fill, f"{name}[]")
        rows = np.searchsorted(offsets, list(found), "right") - 1
        complaints |= zip(rows.tolist(), found.values(), strict=True)
        return _each(items, lambda leaf: ragged.trusted(leaf, offsets.copy())), complaints

    def _fixed_lists(self, array: Any, fill: Any, name: str) -> tuple[Any, Complaints]:
        count, size = len(array), array.type.list_size
        values = array.values.slice(array.offset * size, count * size)
        if array.null_count:
            values = values.take(self._pa.array(np.arange(count * size), mask=np.repeat(_nulls(array), size)))
        items, found = self._convert(values, fill, f"{name}[]")

        def shaped(leaf: Any) -> Any:
            if isinstance(leaf, ragged.RaggedArray):
                return ragged.trusted(leaf, np.arange(count + 1) * size)
            return leaf.reshape(count, size, *leaf.shape[1:])

        return _each(items, shaped), {item // size: complaint for item, complaint in found.items()}


_DTYPES: dict[int, np.dtype[Any] | None] = {}  # by the id of an Arrow type that has no parameters


def _dtype_of(pa: Any, kind: Any) -> np.dtype[Any] | None:
    """None for a type whose values are not of one size."""
    if kind.id not in _DTYPES:
        if hasattr(kind, "unit"):
            return np.dtype(f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
        names = {"bool": "?", "halffloat": "f2", "float": "f4", "date32[day]": "M8[D]", "date64[ms]": "M8[ms]"}
        plain = str(kind) in names or pa.types.is_integer(kind) or pa.types.is_floating(kind)
        _DTYPES[kind.id] = np.dtype(names.get(str(kind), str(kind))) if plain else None
    return _DTYPES[kind.id]


def _numbers(array: Any, kind: Any, dtype: np.dtype[Any]) -> Array:
    """Reads the buffer itself, since `to_numpy` would turn integers with nulls into floats, and releases the GIL."""
    if not (count := len(array)):
        return np.empty(0, dtype)
    data, width = array.buffers()[1], kind.bit_width // 8
    if not width:
        return _bits(data, array.offset, count)
    if width < dtype.itemsize:  # Dates and times of 32 bits.
        return np.frombuffer(data, np.int32, count, array.offset * width).astype(dtype)
    values = np.frombuffer(data, dtype, count, array.offset * width)
    return values if data.is_mutable else values.copy()


def _whole(array: Any) -> Array:
    return _numbers(array, array.type, np.dtype(str(array.type)))


def _bits(buffer: Any, first: int, count: int) -> Array:
    packed = np.frombuffer(buffer, np.uint8)[first // 8 : (first + count + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[first % 8 :][:count].view(bool)


def _nulls(array: Any) -> Array:
    if array.null_count == len(array):
        return np.ones(len(array), bool)
    return ~_bits(array.buffers()[0], array.offset, len(array))


def _fitted(pa: Any, fill: Any, kind: Any, dtype: np.dtype[Any]) -> Any:
    """`fill` as a value of the column, unless that would change it."""
    if fill is _NO_FILL or isinstance(fill, Mapping | list | tuple):
        return _NO_FILL
    number = isinstance(fill, int | float | np.number | np.bool_)
    if dtype.hasobject:
        if pa.types.is_decimal(kind) and (number or isinstance(fill, decimal.Decimal)):
            return decimal.Decimal(str(fill))
        fits = isinstance(fill, str if "string" in str(kind) else bytes if "binary" in str(kind) else ())
        return fill if fits or fill is None or pa.types.is_null(kind) else _NO_FILL
    if dtype.kind not in "mM" and not number:
        return _NO_FILL
    try:
        with np.errstate(all="raise"):
            value = np.array(fill, dtype)[()]
    except (ValueError, TypeError, ArithmeticError):
        return _NO_FILL
    return value if dtype.kind in "fmM" or value == fill else _NO_FILL


def _complain(nulls: Array, name: str, fill: Any, kind: Any) -> Complaints:
    if fill is _NO_FILL:
        fix = "Pass fill_nulls= with a value, or a dict of them by column, or leave the column out with columns=."
    else:
        fix = f"It holds {kind}, which {fill!r} does not fit. Pass fill_nulls= with a dict of values by column."
    return dict.fromkeys(np.flatnonzero(nulls).tolist(), f'column "{name}" is null. {fix}')


def _each(nest: Any, change: Callable[[Any], Any]) -> Any:
    return {key: _each(child, change) for key, child in nest.items()} if isinstance(nest, dict) else change(nest)
