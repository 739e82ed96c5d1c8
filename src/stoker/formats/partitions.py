"""The columns that are spelt in the names of folders, as in `year=2024/city=Oslo/part-0.parquet`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.core.ragged import Array
from stoker.errors import PipelineError
from stoker.formats import arrow
from stoker.storage.paths import rooted

Value = str | None  # as a folder spells it, or None for a null

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_DELTA_TYPES = {"byte": "int8", "short": "int16", "integer": "int32", "long": "int64", "float": "float32"}
_DELTA_TYPES |= {"double": "float64", "boolean": "bool", "date": "date32"}
_DELTA_TYPES |= dict.fromkeys(("timestamp", "timestamp_ntz"), "timestamp[us]")


class FolderMisfit(Exception):
    """A folder's value is not of its column's type."""


def partitions(paths: Sequence[str], root: str, columns: Collection[str] | None = None) -> dict[str, list[Value]]:
    """Returns the columns that `key=value` folders give: for each key, a value for each of `paths`.

    Without `columns`, the folders below `root` count, which is `common_folder(patterns, files)`. With `columns`, the
    keys that it names count, wherever their folders lie. A file with no folder for a key has None. A reader takes a
    value from here only for a file that does not store that column itself.

    A `Files` keeps `root` among its options and calls this with its own paths, since its copies may reorder them.
    """
    found = {folder: _pairs(folder, root if columns is None else os.sep) for folder in set(map(os.path.dirname, paths))}
    pairs = [found[os.path.dirname(path)] for path in paths]
    keys = dict.fromkeys(key for own in pairs for key in own if columns is None or key in columns)
    unescaped = {value: _unescaped(value) for own in found.values() for value in own.values()}
    return {
        key: [None if (value := own.get(key, _NULL)) == _NULL else unescaped[value] for own in pairs]
        for key in keys
        if columns is not None or _is_key({own.get(key) for own in found.values()})
    }


def partition_type(values: Sequence[Value], declared: Collection[str] = ()) -> Any:
    """Returns the Arrow type of a key that has these values, and to which the logs of Delta tables give these types.

    With no log, values are integers or booleans only if each has one spelling, so that `007`, `+7` and `7` stay apart.
    """
    pa, given = arrow.pyarrow(), {value for value in values if value is not None}
    if len(declared) == 1 or "string" in declared:
        (name,) = {"string"} & set(declared) or declared
        if digits := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", name):
            return pa.decimal128(int(digits[1]), int(digits[2]))
        return pa.type_for_alias(_DELTA_TYPES.get(name, "string"))
    if not given:  # It takes the type of a fill.
        return pa.null()
    if given <= {"true", "false"} or given <= {"True", "False"}:
        return pa.bool_()
    whole = all(_PLAIN_INTEGER.fullmatch(value) and -(2**63) <= int(value) < 2**63 for value in given)
    return pa.int64() if whole else pa.string()


def partition_column(key: str, value: Value, kind: Any, rows: int, *, may_respell: bool) -> Any:
    """Returns an Arrow array of type `kind` that repeats one folder's value, or raises `FolderMisfit`.

    `may_respell` says that the type is meant for the folders, so that `007` may become 7. It is not if the type is
    that of a column which other files store.
    """
    pa = arrow.pyarrow()
    if value is None:
        return pa.nulls(rows, kind)
    is_naive = pa.types.is_timestamp(kind) and not kind.tz
    with contextlib.suppress(pa.ArrowException):
        one = arrow.strings([value.removesuffix("Z") if is_naive else value]).cast(kind)
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if not is_number or _spells(value, arrow.numbers(one)[0], may_respell):
            return pa.repeat(one[0], rows)
    raise FolderMisfit(f'its folder gives {value!r} for column "{key}", which holds {kind}')


def _spells(value: str, number: Any, may_respell: bool) -> bool:
    """Whether `value` is this number. Arrow's cast reads 0x10 as 16, and makes what overflows infinite."""
    if may_respell:
        return "x" not in value.lower() and np.isinf(number) == ("inf" in value.lower())
    return value in (str(number), str(number.item()), str(number.item()).removesuffix(".0"))


class FolderColumns(NamedTuple):
    """What folders give to tables whose files have no schema. It fills each row that lacks the column."""

    values: Mapping[str, Mapping[str, Value]] = {}  # by key, and then by folder
    asked: frozenset[str] = frozenset()  # the keys whose types the user has set

    @staticmethod
    def of(
        paths: Sequence[str], root: str, columns: Collection[str] | None, asked: Collection[str], nulls: Collection[str]
    ) -> FolderColumns:
        """A key whose type is `asked` for counts wherever its folder lies. `nulls` are spellings of no value."""
        found = partitions(paths, root, columns) | (partitions(paths, root, asked) if columns is None and asked else {})
        folders = list(map(os.path.dirname, paths))
        values = {
            key: {folder: None if value in nulls else value for folder, value in zip(folders, of_files, strict=True)}
            for key, of_files in found.items()
        }
        return FolderColumns(values, frozenset(values.keys() & asked))

    def dtype(self, key: str) -> np.dtype[Any] | None:
        """Returns the type that a key's values show, or None if all are null."""
        kind = partition_type(list(self.values[key].values()))
        return None if arrow.pyarrow().types.is_null(kind) else arrow.dtype_of(kind) or np.dtype(str)

    def check(self, key: str, kind: Any) -> None:
        """Refuses a type that the user has set, unless every folder's value fits it."""
        try:
            for value in dict.fromkeys(self.values[key].values()):
                partition_column(key, value, kind, 1, may_respell=True)
        except FolderMisfit:
            fix = 'Pass another, such as "str", or list it in the null_values of read_csv.'
            what = f'The folders named "{key}=..." do not fit its type in types: {value!r} is not {kind}.'
            raise PipelineError(f"{what} {fix}") from None

    def value(self, key: str, path: str) -> Value:
        return self.values[key][os.path.dirname(path)] if key in self.values else None

    def explained(self, nulls: arrow.Complaints, paths: Mapping[int, str], files: Array, hint: str) -> arrow.Complaints:
        """Adds to each complaint of a null that no folder gives that column a value, or else `hint`."""

        def cause(why: str, path: str) -> str:
            keys = (key for key in self.values if why.startswith(f'column "{key}" ') and self.value(key, path) is None)
            return next((f' Its path has no folder "{key}=..." with a value.' for key in keys), hint)

        return {row: why + cause(why, paths[files.item(row)]) for row, why in nulls.items()}

    def added_to(
        self, table: Any, paths: Mapping[int, str], files: Array, lacking: Callable[[str], Array | bool]
    ) -> tuple[Any, arrow.Complaints]:
        """Fills in an Arrow table, whose row `n` is from `paths[files[n]]`, and says where that fails.

        `lacking(key)` says which of the nulls in that column stand for no column, and were not stored as nulls.
        """
        pa, complaints = arrow.pyarrow(), arrow.Complaints()
        for key in self.values:
            if key not in table.schema.names:
                continue
            own = table[key].combine_chunks()
            if not (needed := arrow.null_rows(own) & lacking(key)).any():
                continue
            distinct, picks = np.unique(files, return_inverse=True)
            ones = [pa.nulls(1, own.type)] * (1 + len(distinct))
            for place, file in enumerate(distinct.tolist(), 1):
                try:
                    value = self.value(key, paths[file])
                    ones[place] = partition_column(key, value, own.type, 1, may_respell=key in self.asked)
                except FolderMisfit as misfit:
                    fix = f'Give "{key}" a type of numbers or "str" in types=, or leave it out with columns=.'
                    why = f"{misfit} in other rows. {fix}"
                    complaints |= dict.fromkeys(np.flatnonzero(needed & (files == file)).tolist(), why)
            given = pa.concat_arrays(ones).take(arrow.integers((picks + 1) * needed))
            filled = arrow.pyarrow("pyarrow.compute").coalesce(own, given)
            table = table.set_column(table.schema.get_field_index(key), key, filled)
        return table, complaints


NO_FOLDERS = FolderColumns()


def _pairs(folder: str, root: str) -> dict[str, str]:
    names = (name.partition("=") for name in os.path.relpath(rooted(folder), root).split(os.sep))
    return {_unescaped(key): value for key, sign, value in names if key and sign}


def _is_key(spellings: set[str | None]) -> bool:
    """Writers of partitions escape a `=` in a value, so `lr=0.1,bs=32` is none. Nor is the padding of base64."""
    return spellings == {""} or any(value and "=" not in value for value in spellings)


def _unescaped(name: str) -> str:
    from urllib.parse import quote, unquote_to_bytes

    data = unquote_to_bytes(os.fsencode(name))
    try:
        return data.decode()
    except UnicodeDecodeError:  # Replacement characters would make different values equal.
        return quote(data)
