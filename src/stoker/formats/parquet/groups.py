"""Decodes one row group from start to end, a part at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.core.chunk import Block, Chunk, Failure, Index, State, new_tags
from stoker.errors import DataError, damaged
from stoker.formats import arrow
from stoker.formats.parquet import extensions, merging
from stoker.formats.parquet.batches import Batches
from stoker.formats.parquet.catalog import BUFFER_BYTES, ParquetFiles, RowGroup
from stoker.formats.parquet.footers import column_chunks, is_encrypted, leaves_of
from stoker.formats.parquet.schemas import ONE_TYPE
from stoker.formats.partitions import FolderMisfit, partition_column
from stoker.plan.node import Scope
from stoker.runtime.cursor import Cursor
from stoker.runtime.lifetime import Lifetime
from stoker.runtime.memory import Share

MOST_ROW_BYTES = 1 << 30

_PAGE_BYTES = 128 << 10  # a guess, since a footer does not give the size of pages
_LEVEL_BYTES = 8  # for each value of a nested column: two levels of 16 bits, in buffers that grow by doubling
_FOOTER_GROWTH = 3  # once it is parsed. Each input keeps its own.
_MOST_ROWS = 1 << 18
_THREADED_FROM_BYTES = 512 << 10
_FEWER_COLUMNS = "read fewer columns with columns="
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # of a decoded value; the rest take 8


class Tabular(Block):
    """Rows of an Arrow table. Those of one source all have its schema."""

    def __init__(self, table: Any, row_bytes: int) -> None:
        self.table, self._row_bytes = table, row_bytes

    def take(self, index: Index) -> Block:
        if isinstance(index, slice) and index.step in (None, 1):
            return Tabular(self.table[index], self._row_bytes)
        return Tabular(self.table.take(arrow.integers(np.arange(len(self.table))[index])), self._row_bytes)

    def nbytes(self) -> int:
        return len(self.table) * self._row_bytes

    def join(self, others: Sequence[Block]) -> Block:
        parts = [part for part in (self, *others) if isinstance(part, Tabular)]
        table = arrow.pyarrow().concat_tables([part.table for part in parts])
        return Tabular(table, sum(part.nbytes() for part in parts) // max(len(table), 1))


_Part = tuple[Tabular, dict[int, Failure]]  # some rows, and those among them that have failed


class _Sizes(NamedTuple):
    """The sizes of the chosen columns of a row group, from its footer."""

    offset: int | None
    row_bytes: int  # while it is decoded
    working_bytes: int  # what pyarrow holds while the group is open
    dictionary_bytes: int
    exact: bool  # False with strings, which a dictionary can make any number of times larger


class GroupRows(Cursor):
    """A cursor over one row group, in which a sequence number is a row's number.

    Damage is one failed row, which stands for the rest of the group. `lanes` groups are open at once.
    """

    def __init__(self, files: ParquetFiles, split: int, state: State | None, scope: Scope, lanes: int) -> None:
        self._split, self._pass_seed, self._schema = split, scope.pass_seed, files.catalog.schema
        self._rows, self._row = files.catalog.groups[split].rows, state["row"] if state else 0
        self._tables = _Decoding(files, files.catalog.groups[split], scope, lanes).tables(self._row)

    def _next(self, most: int) -> Chunk | None:
        if (first := self._row) >= self._rows:
            self._tables.close()
            return None
        try:
            block, failures = next(self._tables)
            self._row += len(block.table)
        except DataError as error:
            pa, schema = arrow.pyarrow(), self._schema
            block = Tabular(pa.Table.from_arrays([pa.nulls(1, field.type) for field in schema], schema=schema), 1)
            self._row, failures = self._rows, {0: Failure(error, counts=False)}
        tags = new_tags(len(block.table), self._split, first, self._pass_seed)
        return Chunk(block, tags, failures, functools.partial(_state, first + len(tags), self._row))


def _state(end: int, after: int, seq: int) -> State:
    return {"row": after if seq == end else seq}


@dataclasses.dataclass
class _Decoding:
    files: ParquetFiles
    group: RowGroup
    scope: Scope
    lanes: int
    offset: int | None = None

    def tables(self, row: int) -> Generator[_Part]:
        """Yields the rows from `row` on, and raises DataError in place of the first that it cannot give."""
        if self.group.fault:
            raise damaged(self.files.paths[self.group.file], self.group.fault)
        reason, arrow_error = "", arrow.pyarrow().ArrowException  # Python may be ending when this generator is closed.
        # A read that meets damage loses all its rows. So it is tried again in the smallest steps, whose size
        # depends on the file alone: which rows come must not depend on the budget.
        for least in (False, True):
            lifetime = Lifetime(self.scope.lifetime)
            try:
                for block, failures in self._read(row, least, lifetime):
                    row += len(block.table)
                    yield block, failures
                reason = f"its pages end after {row:,} of its {self.group.rows:,} rows"
            except (arrow_error, OSError, UnicodeError, extensions.Unreadable) as error:
                reason = self.files.reason(self.group.file, error)
            finally:
                lifetime.stop()
        raise self._row_error(
            row,
            f"row group {self.group.number} cannot be decoded ({reason}). Copy or write the file again. "
            f"ignore_errors() drops the {self.group.rows - row:,} rows that are left in the group.",
        )

    def _row_error(self, row: int, what: str) -> DataError:
        path, record = self.files.paths[self.group.file], self.group.first + row
        return damaged(path, what, self.offset, record=record, unit="row", byte="in the row group at byte {}")

    def _read(self, start: int, least: bool, lifetime: Lifetime) -> Iterator[_Part]:
        files, group, ledger = self.files, self.group, self.scope.resources.ledger
        account = ledger.account(lifetime)
        what = f"Decoding row group {group.number} of {files.paths[group.file]}"
        types = dict(zip(files.catalog.schema.names, files.catalog.schema.types, strict=True))
        with (
            files.reader(group.file, group.footer_bytes, keeps_open=not ledger.is_one_of_many) as reader,
            files.batches(group.file, reader, types, [name for name in group.int96 if name in types]) as batches,
        ):
            sizes = self._plan(reader, start)
            room = max(ledger.share(Share.DECODED) // self.lanes, 1)
            step = min(_power_of_two((256 << 10) // sizes.row_bytes), 256)

            def rows_for(row_bytes: int) -> int:
                return step if least else max(min(room // row_bytes, _MOST_ROWS) // step, 1) * step

            count, row, row_bytes = rows_for(sizes.row_bytes) if sizes.exact else step, 0, sizes.row_bytes
            threads = not least and sizes.row_bytes * group.rows >= _THREADED_FROM_BYTES and self._may_use_all_cores()
            parts = batches.read([group.number], count, threads)
            held, spare, working = list[_Part](), 0, sizes.working_bytes
            if ledger.is_one_of_many:
                # What one reader holds beside its pages is lost in the slack of a budget, but not that of hundreds.
                working += sizes.dictionary_bytes
                ledger.account(lifetime).hold(_FOOTER_GROWTH * group.footer_bytes // self.lanes)
                # A group that is smaller than its reader is decoded whole, so that the reader can go.
                spare = 0 if least else working
            while True:
                lifetime.check()
                account.require(working + min(count, group.rows) * row_bytes, what, _FEWER_COLUMNS)
                if (part := next(parts, None)) is None:
                    break
                files.local(group.file)
                table, stored, misfits = self._conformed(batches, *part, row, start)
                if not sizes.exact:
                    row_bytes = max(table.get_total_buffer_size() // max(len(table), 1), sizes.row_bytes)
                    count = min(rows_for(row_bytes), 8 * count)
                    batches.resize(count)
                skipped, row = max(start - row, 0), row + len(table)
                if row > start:
                    failures = self._failures(stored, misfits, row - len(table), skipped) if misfits else {}
                    held.append((Tabular(table.slice(skipped), row_bytes), failures))
                if (spare := spare - len(table) * row_bytes) <= 0:
                    yield from _emptied(held)
        del reader, batches, parts
        account.require(sum(block.nbytes() for block, _ in held), what, _FEWER_COLUMNS)
        yield from _emptied(held)

    def _may_use_all_cores(self) -> bool:
        """Whether pyarrow may decode columns on its own pool of threads, which is as large as the machine."""
        workers = self.scope.resources.settings.workers
        is_alone = not self.scope.inline and not self.scope.resources.ledger.is_one_of_many
        return is_alone and (workers is None or workers >= arrow.pyarrow().cpu_count())

    def _plan(self, reader: Any, start: int) -> _Sizes:
        catalog, stored = self.files.catalog, set(reader.schema_arrow.names)
        try:
            sizes = _sizes(reader, self.group, leaves_of(reader, set(catalog.schema.names)))
        except OSError:
            number = self.group.number
            if names := [
                name for name in catalog.schema.names if is_encrypted(reader, number, leaves_of(reader, [name]))
            ]:
                fix = "Leave them out with columns=, or read the file with pyarrow and write it decrypted."
                raise self._row_error(
                    start, f"the columns {names} are encrypted, and Stoker takes no keys. {fix}"
                ) from None
            raise
        self.offset = sizes.offset
        if self.group.ranged and self.group.ranged[0] in catalog.schema.names:
            name, values = self.group.ranged
            if len(values) != reader.metadata.num_rows:
                raise self._row_error(
                    start,
                    f'its pandas index "{name}" was kept only as {values}, which does not fit its rows, '
                    f"so its values are lost. Call reset_index() before writing, or "
                    f"pass columns={[other for other in catalog.schema.names if other != name]}.",
                )
            stored.add(name)
        missing = [name for name in catalog.schema.names if name not in stored and name not in catalog.in_folders]
        if missing and self.files.fill_nulls is None:
            fix = "Pass fill_nulls= to give it a value, or leave it out with columns=."
            raise self._row_error(start, f'it has no column "{missing[0]}", which other files have. {fix}')
        if sizes.row_bytes > MOST_ROW_BYTES:
            fix = "If the file is sound, leave its largest column out with columns=."
            raise self._row_error(start, f"a row takes {sizes.row_bytes:,} bytes, and the limit is 1 GiB. {fix}")
        return sizes

    def _conformed(
        self, batches: Batches, batch: Any, in_nanoseconds: Any, row: int, start: int
    ) -> tuple[Any, Any, merging.Misfits]:
        """Returns the batch at `row` as a table with the schema of all the files, then its own schema, and the rows
        whose values the table's types cannot hold."""
        pa, catalog = arrow.pyarrow(), self.files.catalog
        if in_nanoseconds is None and batch.schema.equals(catalog.schema):
            return pa.Table.from_batches([batch]), batch.schema, {}
        if self.group.ranged and self.group.ranged[0] in catalog.schema.names:
            name, values = self.group.ranged
            values = values[self.group.first + row :][: len(batch)]
            batch = batch.append_column(name, arrow.integers(np.fromiter(values, np.int64)))
        columns, misfits = batches.converted(batch, in_nanoseconds)
        for field in catalog.schema:
            if field.name not in columns:
                value = catalog.in_folders[field.name][self.group.file] if field.name in catalog.in_folders else None
                try:
                    columns[field.name] = partition_column(
                        field.name, value, field.type, len(batch), may_respell=field.name not in catalog.stored
                    )
                except FolderMisfit as misfit:
                    raise self._row_error(start, f"{misfit} in other files. {ONE_TYPE}") from None
        table = pa.Table.from_arrays([columns[name] for name in catalog.schema.names], schema=catalog.schema)
        return table, batch.schema, misfits

    def _failures(self, stored: Any, misfits: merging.Misfits, first: int, skipped: int) -> dict[int, Failure]:
        """Returns the errors of a batch that starts at row `first`, by their places after its `skipped` rows."""
        schema, complaints = self.files.catalog.schema, {}
        for field in stored:
            targets = dict(merging.leaves(schema.field(field.name).type, field.name))
            for leaf, kind in merging.leaves(extensions.plain_type(field), field.name):
                if field.name in self.group.int96 and kind == arrow.pyarrow().timestamp("us"):
                    complaints[leaf] = (
                        f'column "{leaf}" is read as {targets[leaf]}, which would change this INT96 timestamp. No type '
                        "holds both nanoseconds and years outside 1678 to 2261, and the first rows decide which are "
                        "kept. Write the column in one unit, or leave it out with columns=."
                    )
                else:
                    complaints[leaf] = (
                        f'column "{leaf}" holds {kind}, and must become {targets.get(leaf)} to match other files, '
                        f"which would change this row's value. {ONE_TYPE}"
                    )
        rows = sorted(row for row in misfits if row >= skipped)
        return {row - skipped: Failure(self._row_error(first + row, complaints[misfits[row]])) for row in rows}


def _emptied(parts: list[_Part]) -> Iterator[_Part]:
    while parts:
        yield parts.pop(0)


def _sizes(reader: Any, group: RowGroup, leaves: list[int]) -> _Sizes:
    paths = reader.reader.column_paths
    offsets, decoded, working, dictionaries, exact = [], 0, 0, 0, True
    for number, column in zip(leaves, column_chunks(reader, group.number, leaves), strict=True):
        kind, size = column.physical_type, max(column.total_uncompressed_size, 0)
        fixed = reader.schema.column(number).length if kind == "FIXED_LEN_BYTE_ARRAY" else 0
        offsets.append(column.dictionary_page_offset or column.data_page_offset)
        exact = exact and kind != "BYTE_ARRAY"
        width = (fixed or _WIDTHS.get(kind, 8)) + (_LEVEL_BYTES if len(paths[number]) > 1 else 0)
        decoded += max(column.num_values, 0) * width + (size if kind == "BYTE_ARRAY" else 0)
        dictionary = max(column.data_page_offset - offsets[-1], 0)
        working += min(size, dictionary + _PAGE_BYTES + BUFFER_BYTES)
        dictionaries += min(size, dictionary)
    return _Sizes(min(offsets, default=None), max(decoded // group.rows, 1), working, dictionaries, exact)


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)
