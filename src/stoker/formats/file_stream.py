"""The bases of the sources that are streamed from files, and the stage that reads one: a scan, then a decoder."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from stoker.core.chunk import ENDLESS, Chunk, State
from stoker.core.frozen import frozen
from stoker.core.sharding import Resharded, Shard
from stoker.errors import StorageError
from stoker.formats.file_source import FileSource, PackedFiles
from stoker.formats.sliced import Counts, counts_before, counts_of, open_sliced, saved_counts
from stoker.formats.splits import OpenRoute, Route, Splits
from stoker.formats.streams import SplitStream, mixing_terms
from stoker.operators.order import Slice
from stoker.plan.capabilities import Sharded
from stoker.plan.node import Node, Scope, Traits
from stoker.plan.role import Role
from stoker.plan.stage import Stage
from stoker.plan.step import Step, StepTraits, Work
from stoker.runtime.context import Context
from stoker.runtime.cursor import Cursor, Labelled
from stoker.runtime.lifetime import Lifetime
from stoker.storage.files import Files, fetched_by

END = -1  # the `offset` of a state once its file has no more rows, or damage hides them
# By the places, and by whether damage is looked for. They outlast a pass, since a plain loop plans each of its own.
_counts: weakref.WeakKeyDictionary[Files, dict[tuple[range, bool], Counts]] = weakref.WeakKeyDictionary()


@frozen
class FileStream(FileSource, SplitStream):
    """A stream whose splits are files or parts of files. Pass a subclass's own fields by keyword.

    A format gives `splits`, `open_split`, `extent` and a `reader`, which is usually `scan_stage`.
    """

    # The options that decide which rows come, and so must be the same for a saved state to fit.
    settings: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    # Files of one name and size are dealt in the order of their paths. Planning sets it.
    by_path: bool = dataclasses.field(default=False, kw_only=True)
    # The rows that it gives, by their count in the order of the files. Planning sets it, in place of slices.
    places: range | None = dataclasses.field(default=None, kw_only=True)

    seeks: ClassVar[bool] = True  # opening a plain split at a state costs little

    def open_split(self, split: int, state: State | None, scope: Scope, strided: bool) -> Cursor:
        """Returns a cursor over one split, from its start or from a state. One thread runs it, so keep it cheap.

        Tag rows with `new_tags(count, split, first_row, scope.pass_seed)`. The blocks of different splits must `join`.
        Give each chunk a `state_at`. Its states must hold an `offset` in bytes or a `row`, from which the rest of the
        split is judged, and must lead to the same tags as reading from the start does.
        `strided` says that some rows will be passed over, and so never be decoded.
        """
        raise NotImplementedError

    def extent(self, split: int, state: State | None) -> tuple[int, list[tuple[int, int]]]:
        """Returns the file and the byte ranges that `open_split` will read. Those of an object are fetched ahead."""
        raise NotImplementedError

    def file_order(self) -> Sequence[int]:
        """Returns the files in the order in which they are dealt to ranks."""
        return self.name_order if self.by_path else self.files.by_name

    def signature(self, rows_pinned: bool) -> str | None:
        terms = mixing_terms(self) + [f"rows in {self.places}"] * (self.places is not None)
        if self.own:
            terms.append(f"distributed in order {zlib.crc32(repr(self.files.by_name).encode()):08x}")
        return self.signed(*self.settings, *terms)

    def by_split(self, shard: Shard) -> FileStream:
        return dataclasses.replace(self, own=shard, by_path=self.name_order != self.files.by_name)

    def as_listed(self) -> Node:
        """Returns the source as release 0.1.0 dealt it out."""
        return dataclasses.replace(self, by_path=False, rotates=False) if self.by_path or self.rotates else self


@frozen
class ByteStream(FileStream):
    """A stream whose splits are whole files, plain or compressed, and whose states hold an `offset` in their bytes.

    A format gives `open_split` and `reader`, and the three methods below that sharing out and resuming ask. Its cursor
    unpacks a file itself, if `files.compression` names a method.
    """

    files: PackedFiles

    def is_lost(self, split: int) -> bool:
        """Whether a file of 0 bytes is an error, and not a file with no rows."""
        raise NotImplementedError

    def can_seek(self, split: int, state: State) -> bool:
        """Whether a state's offset is a place in the file, and not in what unpacking it from its start gives."""
        raise NotImplementedError

    def expect(self, splits: list[int]) -> None:
        """Fetches side by side what resuming these files will look at first. It only saves time, and may do nothing."""
        raise NotImplementedError

    def splits(self) -> Splits:
        return Splits(self.file_order(), self._size_after, is_packed=self._is_packed, expect=self.expect)

    def extent(self, split: int, state: State | None) -> tuple[int, list[tuple[int, int]]]:
        size, offset = self.files.versions[split].size, state["offset"] if state else 0
        start = size if offset == END else offset if state and self.can_seek(split, state) else 0
        return split, [(start, size)] if start < size else []

    def _size_after(self, split: int, state: State | None) -> int:
        size, offset = self.files.versions[split].size, state["offset"] if state else 0
        if offset == END:
            return 0
        if not size:  # It counts only if it is an error, which some rank must meet.
            return int(self.is_lost(split))
        return size // 2 + 1 if state and offset and not self.can_seek(split, state) else max(size - offset, 0)

    def _is_packed(self, split: int) -> bool:
        try:
            return self.files.compression(split) is not None
        except StorageError:  # Reading reports it.
            return False


def open_route(source: FileStream, route: Route, scope: Scope) -> Iterator[Cursor]:
    """Returns a cursor for each split of a route. The bytes of remote files are fetched ahead of their cursors.

    It is no generator, which would seem to have ended once it had raised.
    """
    if not source.files.remote:
        return itertools.starmap(functools.partial(source.open_split, scope=scope, strided=route.strided), route.stops)
    from stoker.storage.remote.ahead import ReadAhead
    from stoker.storage.remote.fetching import ByteRange

    def ranges(split: int, state: State | None) -> list[ByteRange]:
        number, extent = source.extent(split, state)
        return [ByteRange(url, *pair) for pair in extent] if (url := source.files.url(number)) else []

    def open_stop(split: int, state: State | None) -> Cursor:
        ahead.next_split()
        return _OpenedLate(functools.partial(fetching.open_split, split, state, scope, route.strided), ahead.report)

    lifetime, plans, ledger = Lifetime(scope.lifetime), itertools.starmap(ranges, route.stops), scope.resources.ledger
    ahead = ReadAhead(plans, lifetime, ledger, readers=route.lanes, most_bytes=route.most_bytes, eager=not scope.inline)
    fetching = dataclasses.replace(source, files=fetched_by(source.files, ahead))
    stopping: Iterator[Any] = iter(lifetime.stop, None)  # Asking past the last split ends the fetching.
    return itertools.chain(itertools.starmap(open_stop, route.stops), stopping)


class _OpenedLate(Cursor):
    """Opens a cursor on its first read. So every lane has sent its requests before a remote split is waited for."""

    def __init__(self, open_rows: Callable[[], Cursor], report_waits: Callable[[], None] = lambda: None) -> None:
        self._open, self._report_waits = open_rows, report_waits
        self._rows: Cursor | None = None

    def _next(self, most: int) -> Chunk | None:
        try:
            self._rows = self._rows or self._open()
            return self._rows.read(most)
        finally:
            self._report_waits()


class Elsewhere(NamedTuple):
    """A cluster that reads the splits of a stream, so that this host need not."""

    name: str
    opener: Callable[[FileStream, Scope], OpenRoute]


@frozen
class Scan(Sharded):
    """The sequential part of a stream: says where the next rows lie."""

    source: FileStream
    elsewhere: Elsewhere | None = dataclasses.field(default=None, kw_only=True)

    def label(self) -> str:
        where = f", on {self.elsewhere.name}" if self.elsewhere else ""
        sliced = "" if self.source.places is None else ", which are sliced one by one"
        return f"{self.source.label()}: find {self.source.row_name}s{self.source.how_read()}{sliced}{where}"

    def signature(self, rows_pinned: bool) -> str | None:
        return self.source.signature(rows_pinned)

    def describe(self, split: int, ordinal: int) -> str:
        return self.source.describe(split, ordinal)

    def length(self) -> int | None:
        """The length of a source with an index counts positions, which a stream does not use."""
        length, places = None if self.source.traits.random_access else self.source.length(), self.source.places
        return length if length is None or places is None else bisect.bisect_left(places, length)

    def own_traits(self) -> Traits:
        return Traits(shard=self.source.own)

    def for_rank(self, shard: Shard) -> Node:
        return Scan((), dataclasses.replace(self.source, own=shard)) if self.traits.shard else self

    def reshard(self, states: Sequence[State | None], shard: Shard, pass_seed: int) -> Resharded:
        return self.source.reshard(states, shard, pass_seed)

    def open(self, scope: Scope, state: State | None) -> Cursor:
        opener: OpenRoute = functools.partial(open_route, self.source, scope=scope)
        if self.elsewhere and not scope.inline:
            opener = self.elsewhere.opener(self.source, scope)
        splits, places = self.source.splits_in(scope.pass_seed), self.source.places
        if places is None:
            return splits.open(opener, self.traits.shard, state)
        node = Slice((self.source,), "", places.start, places.stop if places.stop < ENDLESS else None, places.step)

        def open_rows() -> Cursor:
            counts = counts_of(state["counts"]) if state else _counted(self.source, node, places, scope)
            sliced = functools.partial(open_sliced, node, counts, opener, scope)
            return Labelled(splits.open(sliced, None, state and state["input"]), counts=saved_counts(counts))

        return _OpenedLate(open_rows)


def _counted(source: FileStream, node: Slice, places: range, scope: Scope) -> Counts:
    """`counts_before`, which the first pass over these files works out."""
    if (key := (places, scope.verifies)) not in (known := _counts.setdefault(source.files, {})):
        in_order, counting = dataclasses.replace(source, mix_seed=None), scope.child()
        try:
            open_whole = functools.partial(open_route, in_order, scope=counting)
            known[key] = counts_before(node, open_whole, len(source.splits().by_name), counting)
        finally:
            counting.lifetime.stop()
    return known[key]


@frozen
class Decode(Step):
    """The parallel part of a stream: turns the chunks of its `Scan` into elements."""

    name: str
    decode: Callable[[Chunk, Context], Chunk]  # It is pickled if the step runs in workers.
    work: Work = Work.NATIVE
    movable: bool = False
    makes_views: bool = False

    @property
    def traits(self) -> StepTraits:
        return StepTraits(self.work, Role.READER, movable=self.movable, makes_views=self.makes_views)

    def label(self) -> str:
        return self.name

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return self.decode(chunk, context)


def scan_stage(source: FileStream, step: Decode, batch_size: int) -> Stage:
    return Stage((Scan((), source),), (step,), batch_size=batch_size)
