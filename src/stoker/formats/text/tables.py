"""What CSV and JSON Lines share: the sample that settles their types, and the way to and from Arrow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stoker.errors import DataError, PipelineError
from stoker.formats.arrow import check_fills, pyarrow
from stoker.formats.text.framing import Syntax, unpacked
from stoker.formats.text.kinds import OBJECT, Kind, arrow_type
from stoker.formats.text.lines import stretches
from stoker.formats.text.stream import PIECE_BYTES, Place
from stoker.storage.files import Files

SAMPLE_BYTES = 4 << 20
SAMPLE_ROWS = 100_000  # A row takes some 250 bytes while it is looked at, however short it is.
SAMPLED_FILES = 16
_HEADER_BYTES = 16 << 10


def sample(files: Files, begin: Callable[[int], tuple[Syntax, Place]]) -> Iterator[tuple[int, list[str]]]:
    """The first rows of files spread over the list. It depends on their names and their text, and on nothing else."""
    listed = [number for number in files.by_name if files.versions[number].size]
    count = min(len(listed), SAMPLED_FILES)
    spread = [listed[turn * (len(listed) - 1) // max(count - 1, 1)] for turn in range(count)]
    has_rows = False
    # Pieces start after the header, and the last runs past the sample.
    with files.glancing(spread, SAMPLE_BYTES // max(count, 1) + PIECE_BYTES + _HEADER_BYTES):
        for turn, number in enumerate(dict.fromkeys(spread + listed)):
            if has_rows and turn >= count:
                return
            try:
                syntax, start = begin(number)
            except DataError:
                continue  # Reading reports it, at its place in the order.
            rows: list[str] = []
            left = SAMPLE_ROWS // count
            for stretch in stretches(files, number, syntax, start):
                within = int(stretch.offsets.searchsorted(start.offset + SAMPLE_BYTES // count)) or int(not rows)
                within, left = min(within, left), left - within
                kept = (
                    row for place, row in enumerate(unpacked(stretch.rows[:within])) if place not in stretch.failures
                )
                rows += [row.decode(errors="replace") for row in kept]
                if within < len(stretch.rows) or left <= 0:
                    break
            has_rows |= bool(rows)
            yield number, rows


def chosen(found: Sequence[str], columns: Sequence[str] | None, types: Mapping[str, Kind], where: str) -> list[str]:
    """The columns to read, given those that the sample has."""
    known = set(found)
    for option, names in (("columns", columns or ()), ("types", types)):
        if found and (unknown := [name for name in names if name not in known]):
            raise PipelineError(
                f'{option} names "{unknown[0]}", but {where} has the columns {list(found)[:50]}. Check its spelling.'
            )
    return list(columns or found)


def check_table_fills(kinds: Mapping[str, Kind], fill_nulls: Any) -> None:
    if kinds and isinstance(fill_nulls, Mapping):
        pa = pyarrow()
        schema = pa.schema({name: arrow_type(pa, kind) for name, kind in kinds.items() if kind is not OBJECT})
        check_fills(schema, {name: fill for name, fill in fill_nulls.items() if kinds.get(name) is not OBJECT})


def arrow_input(data: bytes) -> Any | None:
    """`data` for Arrow's readers, or None if it is not UTF-8, which they do not check in columns that they skip."""
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            return None
    pa = pyarrow()
    # One of Arrow's threads may be the last to let go of it. If Python owned it, that could abort a process at exit.
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    return pa.BufferReader(buffer)


def narrowed(table: Any, kinds: Mapping[str, Kind]) -> Any:
    pa = pyarrow()
    schema = pa.schema({name: arrow_type(pa, kinds[name]) for name in table.column_names})
    return table if table.schema == schema else table.cast(schema)
