"""What `stoker inspect` says of a file, for each format but TFRecord."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.cli.text import counted, literal
from stoker.errors import DataError
from stoker.formats import arrow
from stoker.formats.arrays import hdf5 as h5
from stoker.formats.arrays.hdf5_files import open_hdf5
from stoker.formats.arrays.npy import NpyFiles
from stoker.formats.parquet.catalog import ParquetFiles
from stoker.formats.text.describe import describe
from stoker.formats.webdataset.decoding import Decoder, damaged
from stoker.formats.webdataset.samples import compression_of, samples
from stoker.runtime.memory import format_size
from stoker.sources import text as text_readers
from stoker.sources.files import load
from stoker.storage.files import Files
from stoker.storage.paths import rooted

_MOST_ENTRIES = 200
_TRIED_ROWS = 10_000
_LOADED = {"mat": "MATLAB", "npy": "NumPy array", "npz": "NumPy archive", "image": "Image"}


class Overview(NamedTuple):
    format: str
    total: str | None  # a line that counts its rows
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    call: str | None
    notes: Sequence[str] = ()
    damage: DataError | None = None


def _call(function: str, path: str, *arguments: str) -> str:
    return f"stoker.{function}({', '.join([literal(path), *arguments])})"


def parquet(path: str) -> Overview:
    """From the footer alone."""
    files = ParquetFiles.of([path], os.path.dirname(rooted(path)), None, None)
    groups, schema, _ = files.catalog
    if groups and groups[0].fault:
        raise files.damaged(0, groups[0].fault)
    with files.reader(0) as reader:
        footer, tops = reader.metadata, [parts[0] for parts in reader.reader.column_paths]
    codecs, nulls, uncounted = set(), collections.Counter[str](), set()
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for number, name in enumerate(tops):
            column, form = group.column(number), footer.schema.column(number)
            codecs.add(column.compression.lower())
            # Within a list, the count takes in empty lists too.
            if column.is_stats_set and column.statistics.has_null_count and not form.max_repetition_level:
                nulls[name] += column.statistics.null_count
            elif form.max_definition_level:
                uncounted.add(name)
    rows = [(f.name, str(f.type), "?" if f.name in uncounted else f"{nulls[f.name]:,}") for f in schema]
    fills = [f"{literal(f.name)}: {_fill_for(f.type)}" for f in schema if nulls[f.name]]
    notes = ["A null is an error unless it is filled. Choose values that suit your data."] if fills else []
    notes += ["Where nulls are ?, the footer does not count them. If there are any, pass fill_nulls=."] * bool(
        uncounted
    )
    return Overview(
        f"Parquet, {' and '.join(sorted(codecs)) or 'empty'}; {counted(len(groups), 'row group')}",
        f"Rows:    {sum(group.rows for group in groups):,}",
        ("column", "type", "nulls"),
        rows,
        _call("read_parquet", path, *[f"fill_nulls={{{', '.join(fills)}}}"] * bool(fills)),
        notes,
    )


def _fill_for(kind: Any) -> str:
    types = arrow.pyarrow().types
    if types.is_struct(kind):
        return f"{{{', '.join(f'{literal(field.name)}: {_fill_for(field.type)}' for field in kind)}}}"
    if types.is_nested(kind):
        return _fill_for(kind.value_type) if types.is_fixed_size_list(kind) else "[]"
    if isinstance(kind, arrow.pyarrow().BaseExtensionType):
        return _fill_for(kind.storage_type)
    return '""' if "string" in str(kind) else 'b""' if "binary" in str(kind) else "0"


def webdataset(path: str) -> Overview:
    """From every header, and the first member with each extension."""
    with Files.of([path]).streaming(0) as files:
        return _webdataset(files)


def _webdataset(files: Files) -> Overview:
    path, decoder = files.paths[0], Decoder.of(None)
    seen: dict[str, tuple[str, int, int, int]] = {}  # by extension: the first's value, the count, least and most bytes
    count, damage = 0, None
    for record, sample in enumerate(samples(files, 0, 0, lambda: None)):
        if sample.fault:
            damage = damage or damaged(path, record, *sample.fault)
            continue
        count += 1
        for part in sample.parts:
            if part.extension in seen:
                value, present, least, most = seen[part.extension]
                seen[part.extension] = value, present + 1, min(least, part.size), max(most, part.size)
            elif len(seen) < _MOST_ENTRIES:
                try:
                    value = _shown(decoder.element(files, sample._replace(parts=[part]), record)[part.extension])
                except DataError as error:
                    value, damage = "damaged", damage or error
                seen[part.extension] = value, 1, part.size, part.size
    if damage and not count:
        raise damage
    rows = [
        (
            extension,
            value,
            " to ".join(dict.fromkeys(map(format_size, sizes))),
            "always" if present == count else f"{present:,} of {count:,}",
        )
        for extension, (value, present, *sizes) in seen.items()
    ]
    return Overview(
        f"WebDataset, {compression_of(files, 0) or 'plain'}",
        f"Samples: {count:,}{' readable' if damage else ''}",
        ("member", "first value", "size", "present"),
        rows,
        _call("read_webdataset", path) + (".ignore_errors()" if damage else ""),
        damage=damage,
    )


def hdf5(path: str) -> Overview:
    files, rows = Files.of([path]), list[tuple[str, ...]]()
    by_length = collections.defaultdict[int, list[str]](list)

    def look(file: Any) -> None:
        rows.clear()  # For a remote file it is called again.
        by_length.clear()
        for key, dataset in h5.datasets_in(file).items():
            layout = f"chunks of {dataset.chunks}" if dataset.chunks else "contiguous"
            layout += f", {dataset.compression}" if dataset.compression else ""
            rows.append((key, str(dataset.dtype), str(dataset.shape), layout))
            if dataset.shape and not h5.refusal(dataset, remote=files.remote):
                by_length[dataset.shape[0]].append(key)

    try:
        with open_hdf5(files, 0, {}) as opened:
            opened.run(lambda: look(opened.file))
    except h5.ERRORS as error:
        files.blame(0, error)
        raise DataError(f"{path}: {h5.unsound(error)}", path) from None
    length = max(by_length, default=0)
    keys = by_length[length][:_MOST_ENTRIES]
    notes = ["The call takes the longest datasets. Those of another length need a call of their own."]
    return Overview(
        f"HDF5; {counted(len(rows), 'dataset')}",
        f"Rows:    {length:,}",
        ("dataset", "type", "shape", "layout"),
        rows[:_MOST_ENTRIES],
        _call("read_hdf5", path, f"[{', '.join(map(literal, keys))}]") if keys else None,
        notes * (len(by_length) > 1),
    )


def npy(path: str) -> Overview:
    files = NpyFiles.of([path])
    count, flat, fault = files.contents[0]
    if flat is None:
        return loaded(path, "npy")
    rows = [(str(flat.dtype), str(flat.shape[1:]), flat.order)]
    damage = files.damaged(0, count, *fault) if fault else None
    call = _call("read_npy", path) + (f".take({count})" if damage else "")
    return Overview(
        "NumPy array", f"Rows:    {count:,}", ("type", "shape of a row", "order"), rows, call, damage=damage
    )


def text(path: str) -> Overview:
    found = describe(path)
    assert found
    count = f"Rows:    {found.rows:,}{' readable before the damage' if found.damage else ''}"
    call = _call(found.reader, path) + (f".take({found.rows})" if found.damage else "")
    tried = min(found.rows, _TRIED_ROWS)
    with getattr(text_readers, found.reader)(path).take(tried).ignore_errors().loader(executor="inline") as loader:
        failed = tried - sum(1 for _ in loader)
        notes = [f"{failed:,} of the first {counted(tried, 'row')} cannot be read by this call:"] * bool(failed)
        notes += [str(skipped.error) for skipped in loader.skipped[:3]]
    return Overview(found.format, count, ("column", "type"), [*found.columns.items()], call, notes, found.damage)


def loaded(path: str, kind: str) -> Overview:
    rows = list(itertools.islice(_leaves(load(path), ""), _MOST_ENTRIES + 1))
    notes = [f"Only the first {_MOST_ENTRIES} entries are shown."] * (len(rows) > _MOST_ENTRIES)
    name = _LOADED.get(kind, kind.upper())
    return Overview(name, None, ("entry", "value"), rows[:_MOST_ENTRIES], _call("load", path), notes)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name or "the whole file", _shown(value)


def _shown(value: Any) -> str:
    kind = type(value).__name__
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{'' if isinstance(value, np.ndarray | np.generic) else f'{kind} of '}{value.dtype} {value.shape}"
    return f"{kind} of {len(value):,}" if isinstance(value, str | bytes | list | dict) else kind
