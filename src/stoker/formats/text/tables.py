"""What CSV and JSON Lines share: the sample that settles their types, and the choice of columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.errors import DataError, PipelineError
from stoker.formats.arrow import check_fills, pyarrow
from stoker.formats.file_source import PackedFiles
from stoker.formats.partitions import FolderColumns
from stoker.formats.text.framing import unpacked
from stoker.formats.text.kinds import BOOL, FLOAT, OBJECT, TEXT, Kind, arrow_type, fill_for
from stoker.formats.text.lines import FileLayout, stretches
from stoker.formats.text.stream import PIECE_BYTES
from stoker.storage.files import long_heads

SAMPLE_BYTES = 4 << 20
SAMPLE_ROWS = 100_000  # A row takes some 250 bytes while it is looked at, however short it is.
SAMPLED_FILES = 16
_HEADER_BYTES = 16 << 10


def sample(files: PackedFiles, begin: Callable[[int], FileLayout]) -> Iterator[tuple[int, list[bytes]]]:
    """Yields the first rows of files spread over the list. Only their names and their text decide which."""
    listed = [number for number in files.by_name if files.versions[number].size]
    count = min(len(listed), SAMPLED_FILES)
    spread = [listed[turn * (len(listed) - 1) // max(count - 1, 1)] for turn in range(count)]
    has_rows = False
    # Pieces start after the header, and the last runs past the sample.
    with long_heads(files, spread, SAMPLE_BYTES // max(count, 1) + PIECE_BYTES + _HEADER_BYTES):
        for turn, number in enumerate(dict.fromkeys(spread + listed)):
            if has_rows and turn >= count:
                return
            try:
                _, syntax, start, _ = begin(number)
            except DataError:
                continue  # Reading reports it, at its place in the order.
            rows: list[bytes] = []
            left = SAMPLE_ROWS // count
            for stretch in stretches(files, number, syntax, start):
                within = int(stretch.offsets.searchsorted(start.offset + SAMPLE_BYTES // count)) or int(not rows)
                within, left = min(within, left), left - within
                rows += [row for at, row in enumerate(unpacked(stretch.rows[:within])) if at not in stretch.failures]
                if within < len(stretch.rows) or left <= 0:
                    break
            has_rows |= bool(rows)
            yield number, rows


def settled(
    found: Mapping[str, Kind | None],
    columns: Sequence[str] | None,
    types: Mapping[str, Kind],
    fill_nulls: Any,
    folders: FolderColumns,
    unseen: Kind,
    where: str,
) -> dict[str, Kind]:
    """Returns the type of each column that is read.

    `found` has those of the sample, with None for a column that has shown no value. Such a column takes the type of its
    folders, or else that of its fill, or else `unseen`.
    """
    known = {**found, **{key: folders.dtype(key) for key in folders.values if found.get(key) is None}}
    for option, names in (("columns", columns or ()), ("types", types)):
        if found and (unknown := [name for name in names if name not in known]):
            raise PipelineError(
                f'{option} names "{unknown[0]}", but {where} has the columns {list(known)[:50]}. Check its spelling.'
            )
    for key in folders.asked - found.keys():
        if types[key] is not OBJECT:
            folders.check(key, arrow_type(pyarrow(), types[key]))
    kinds = {name: types.get(name, known.get(name)) for name in columns or known}
    return {n: kind_of_fill(fill_for(fill_nulls, n), unseen) if kind is None else kind for n, kind in kinds.items()}


def check_table_fills(kinds: Mapping[str, Kind], fill_nulls: Any) -> None:
    if kinds and isinstance(fill_nulls, Mapping):
        pa = pyarrow()
        schema = pa.schema({name: arrow_type(pa, kind) for name, kind in kinds.items() if kind is not OBJECT})
        check_fills(schema, {name: fill for name, fill in fill_nulls.items() if kinds.get(name) is not OBJECT})


def kind_of_fill(fill: Any, otherwise: Kind) -> Kind:
    """Returns the type of a column that has shown no value. Any number makes it float, since integers fit that too."""
    if isinstance(fill, bool | np.bool_):
        return BOOL
    return FLOAT if isinstance(fill, int | float | np.number) else TEXT if isinstance(fill, str) else otherwise
