"""The nodes of `read_tfrecord`: by position through an index, or as a stream with none."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker.errors import PipelineError
from stoker.formats.splits import Splits
from stoker.formats.tfrecord.features import columns_of
from stoker.formats.tfrecord.files import RecordFiles
from stoker.formats.tfrecord.framing import bytes_left, open_frames
from stoker.formats.tfrecord.index import RecordIndex
from stoker.formats.tfrecord.parsing import Parser
from stoker.plan.node import Hints, Node, Scope
from stoker.plan.stage import Stage
from stoker.plan.step import Step, Work
from stoker.runtime.chunk import Chunk, State
from stoker.runtime.cursor import Cursor, Wanted
from stoker.runtime.frozen import frozen
from stoker.runtime.ragged import Array
from stoker.runtime.run import Context
from stoker.runtime.shares import Dealt, Share
from stoker.storage.files import Version, version_of
from stoker.storage.paths import Path, refuse_url


class _Data:
    """One version of the files, with their index once it is needed. Datasets made from one source share it."""

    def __init__(self, paths: list[str], versions: list[Version], folder: str | None) -> None:
        self.files = RecordFiles(paths, versions)
        self._folder = folder
        self._index: RecordIndex | None = None
        self._newer: _Data | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Data, (self.files.paths, self.files.versions, self._folder)

    def fingerprinted(self) -> object:
        return self.files

    def current(self) -> _Data:
        versions = [version_of(path) for path in self.files.paths]
        if versions == self.files.versions:
            return self
        if self._newer is None or versions != self._newer.files.versions:
            self._newer = _Data(list(self.files.paths), versions, self._folder)
        return self._newer

    @functools.cached_property
    def by_name(self) -> _Data:
        files, order = self.files, self.files.by_name
        if order == sorted(order):
            return self
        return _Data([files.paths[n] for n in order], [files.versions[n] for n in order], self._folder)

    def index(self, check: Callable[[], None] = lambda: None) -> RecordIndex:
        if self._index is None:
            with self._lock:
                self._index = self._index or RecordIndex(self.files, self._folder, check)
        return self._index


@frozen
class TFRecords(Node):
    data: _Data
    parser: Parser
    uses_index: bool = dataclasses.field(compare=False)
    mix_seed: tuple[int, bool] | None = None
    own: Share | None = None  # it streams only this rank's files

    @staticmethod
    def of(paths: list[str], features: Mapping[str, Any] | None, parse: bool, index: Path | None) -> TFRecords:
        if features is not None and not parse:
            raise PipelineError("parse=False gives each record's bytes, so it takes no features. Drop one of them.")
        parser = Parser(None if features is None else columns_of(features), parse)
        if index is not None:
            refuse_url(os.fspath(index))
            index = os.path.abspath(os.path.expanduser(index))
        paths = [os.path.join(os.getcwd(), path) for path in paths]
        return TFRecords((), _Data(paths, [version_of(path) for path in paths], index), parser, index is not None)

    def label(self) -> str:
        paths = self.data.files.paths
        return f"read_tfrecord({os.path.basename(paths[0]) if len(paths) == 1 else f'{len(paths)} files'})"

    def signature(self, rows_pinned: bool) -> str | None:
        files = self.data.files
        order = zlib.crc32(repr(files.by_name).encode()) if self.own else 0
        how = (", mixed" if self.mix_seed else "") + (f", distributed in order {order:08x}" if self.own else "")
        return f"read_tfrecord({len(files.paths)} files, {files.fingerprint()}{how})"

    def describe(self, split: int, ordinal: int) -> str:
        return f"record {ordinal} of {self.data.files.paths[split]}"

    def length(self) -> int | None:
        return self.data.index().count if self.uses_index else None

    def prepare(self, scope: Scope) -> None:
        if self.uses_index:
            self.data.index(scope.lifetime.check)

    def obstacle(self) -> str | None:
        # Only the first few files, since each costs a read. Building the index checks the others.
        paths = self.data.files.paths[: 0 if self.uses_index else 32]
        files = RecordFiles(paths, [version_of(path) for path in paths])
        for number in range(len(paths)):
            if compression := files.compression(number):
                return f"{files.paths[number]} is compressed with {compression}"
        return None

    @property
    def gathers(self) -> bool:
        return self.uses_index and self.mix_seed is None

    @property
    def reads_data(self) -> bool:
        return True

    @property
    def python(self) -> bool:
        return not self.parser.gives_columns

    def pinned(self) -> Node:
        data = self.data.current()
        return self if data is self.data else dataclasses.replace(self, data=data)

    def unordered(self) -> Node:
        return dataclasses.replace(self, data=self.data.by_name)

    def indexed(self) -> Node:
        return self if self.uses_index else dataclasses.replace(self, uses_index=True)

    @property
    def share(self) -> Share | None:
        return self.own

    def by_split(self, share: Share) -> Node | None:
        return dataclasses.replace(self, own=share, uses_index=False)

    def for_rank(self, share: Share) -> Node:
        return dataclasses.replace(self, own=share) if self.own else self

    def shared_splits(self) -> str | None:
        count = sum(version.size > 0 for version in self.data.files.versions)
        if self.own is None or count >= self.own.world:
            return None
        return (
            f"There are fewer files ({count}) than ranks ({self.own.world}), so every rank goes through them all and "
            "keeps a stride of the records. Write more files, or pass index= or shuffle() to split by position."
        )

    def hinted(self, hints: Hints) -> tuple[Node, Hints]:
        return dataclasses.replace(self, mix_seed=hints.mix_seed) if hints.mix_seed else self, Hints()

    def lowered(self, batch_size: int) -> Node:
        return Verified((Stage((Frames((), self),), (Parse(self),), batch_size=batch_size),))

    def gather(self, tags: Array, context: Context) -> Chunk:
        index = self.data.index()
        return self.parser.read(self.data.files, Chunk(index.locate(tags), tags), context.pool, index)


@frozen
class Frames(Node):
    """The sequential part of a stream: says where the next records lie."""

    source: TFRecords

    def label(self) -> str:
        own = f" for rank {self.share.rank} of {self.share.world}" if self.share else ""
        return f"{self.source.label()}: find records{own}{', mixing the files' if self.source.mix_seed else ''}"

    def signature(self, rows_pinned: bool) -> str | None:
        return self.source.signature(rows_pinned)

    def describe(self, split: int, ordinal: int) -> str:
        return self.source.describe(split, ordinal)

    @property
    def share(self) -> Share | None:
        return self.source.own

    def for_rank(self, share: Share) -> Node:
        return Frames((), dataclasses.replace(self.source, own=share)) if self.share else self

    def _splits(self, lap: int) -> Splits:
        files = self.source.data.files
        return Splits(files.by_name, functools.partial(bytes_left, files), self.source.mix_seed, lap)

    def reshare(self, states: Sequence[State | None], share: Share, lap: int) -> Dealt:
        return self._splits(lap).reshare(states, share)

    def open(self, scope: Scope, state: State | None) -> Cursor:
        def open_file(number: int, saved: State | None, strided: bool) -> Cursor:
            guess = not scope.careful and not strided
            return open_frames(
                self.source.data.files, number, saved, lap=scope.lap, guess=guess, check=scope.lifetime.check
            )

        return self._splits(scope.lap).open(open_file, self.share, state)


@frozen
class Parse(Step):
    source: TFRecords

    def label(self) -> str:
        return f"{self.source.label()}: read, check CRC32C{', parse' if self.source.parser.parse else ''}"

    @property
    def work(self) -> Work:
        return Work.PYTHON if self.source.python else Work.NATIVE

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return self.source.parser.read(self.source.data.files, chunk, context.pool, index=None)


@frozen
class Verified(Node):
    """Lets chunks pass up to the first with a row that was not where it was guessed to be, then starts again
    from that chunk with no more guesses. Nothing after it sees a wrong row, and files of equal records need no scan."""

    shown = False

    def label(self) -> str:
        return self.parent.label()

    def signature(self, rows_pinned: bool) -> str | None:
        return None

    @property
    def buffered(self) -> bool:
        return self.parent.buffered

    @property
    def granule(self) -> int:
        return self.parent.granule

    def open(self, scope: Scope, state: State | None) -> Cursor:
        return _Verifying(self.parent, scope, state)

    def reopen(self, scope: Scope, state: State | None, wanted: Wanted) -> Cursor:
        # Rows that are passed over are not read, so a guess about them would go unchecked.
        return dataclasses.replace(scope, careful=True).open(self.parent, state, wanted)


class _Verifying(Cursor):
    def __init__(self, stage: Node, scope: Scope, state: State | None) -> None:
        self._stage, self._scope = stage, scope
        self._attempt = scope.child()
        self._source = self._attempt.open(stage, state)

    def _next(self, most: int) -> Chunk | None:
        chunk = self._source.read(most)
        if chunk is None:
            self._attempt.lifetime.stop()
        elif not self._attempt.careful and any(failure.misread for failure in chunk.failures.values()):
            self._attempt.lifetime.stop()
            self._attempt = self._scope.child(careful=True)
            self._source = self._attempt.open(self._stage, chunk.trail(chunk.mark(0)))
            return chunk.take(slice(0))
        return chunk
