"""The base of every source that is streamed from files, or from parts of files."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import zlib
from collections.abc import Sequence
from typing import Any, ClassVar

from stoker.errors import StorageError
from stoker.formats.splits import Splits
from stoker.plan.node import Hints, Node, Scope
from stoker.plan.stage import Stage
from stoker.plan.step import Step
from stoker.runtime.chunk import State
from stoker.runtime.cursor import Cursor
from stoker.runtime.frozen import frozen
from stoker.runtime.shares import Dealt, Share
from stoker.storage.compression import SIGNATURE_BYTES, identify
from stoker.storage.files import Files


@frozen
class FileSource(Node):
    """A source over `files`, as they were when the pass began."""

    files: Files
    call: ClassVar[str]  # the public function, such as "read_csv"
    row_name: ClassVar[str] = "row"

    def label(self) -> str:
        paths = self.files.paths
        return f"{self.call}({os.path.basename(paths[0]) if len(paths) == 1 else f'{len(paths)} files'})"

    def signature(self, rows_pinned: bool) -> str | None:
        return f"{self.call}({', '.join([f'{len(self.files.paths)} files', self.files.fingerprint(), *self.terms()])})"

    def terms(self) -> list[str]:
        """What a saved state must agree with, beside the files: the options that decide which rows come."""
        return []

    def describe(self, split: int, ordinal: int) -> str:
        return f"{self.row_name} {ordinal} of {self.files.paths[split]}"

    @property
    def reads_data(self) -> bool:
        return True

    @property
    def reads_files(self) -> bool:
        return True

    def pinned(self) -> Node:
        files = self.files.current()
        return self if files is self.files else dataclasses.replace(self, files=files)

    def unordered(self) -> Node:
        return dataclasses.replace(self, files=self.files.in_name_order)


@frozen
class FileStream(FileSource):
    """A list of splits, which are mixed for a shuffle, dealt to ranks, and dealt again on resuming.

    A format gives `open_split`, `size_left` and `steps`. One whose splits are not whole files also gives
    `split_order` and `describe`. Pass a subclass's own fields by keyword: `Lines((), files, encoding="utf-8")`.
    """

    # Planning sets these.
    mix_seed: tuple[int, bool] | None = dataclasses.field(default=None, kw_only=True)
    own: Share | None = dataclasses.field(default=None, kw_only=True)  # it streams only this rank's splits

    split_name: ClassVar[str] = "files"
    more_splits: ClassVar[str] = "Write more files."
    seeks: ClassVar[bool] = True  # opening a plain split at a state costs little

    def open_split(self, split: int, state: State | None, scope: Scope, strided: bool) -> Cursor:
        """The rows of one split, from its start or from a state of its trail. One thread runs it, so keep it cheap.

        Tag rows with `new_tags(count, split, first_row, scope.lap)`. The blocks of different splits must `join`.
        `strided` says that some rows will be passed over, and so never reach the steps.
        """
        raise NotImplementedError

    def size_left(self, split: int, state: State | None) -> int:
        """About how many bytes of a split lie after a state. It is 0 only if no row does."""
        raise NotImplementedError

    def steps(self) -> tuple[Step, ...]:
        """What turns the chunks of `open_split` into elements, in parallel."""
        raise NotImplementedError

    def compression(self, files: Any, number: int) -> str | None:
        return identify(files.read(number, 0, SIGNATURE_BYTES))

    def split_order(self) -> Sequence[int]:
        """The splits, numbered as they are read, in an order on which ranks agree however each has listed them."""
        return self.files.by_name

    def terms(self) -> list[str]:
        terms = ["mixed"] if self.mix_seed else []
        if self.own:
            terms.append(f"distributed in order {zlib.crc32(repr(self.files.by_name).encode()):08x}")
        return terms

    @property
    def share(self) -> Share | None:
        return self.own

    def by_split(self, share: Share) -> Node | None:
        return dataclasses.replace(self, own=share)

    def for_rank(self, share: Share) -> Node:
        return dataclasses.replace(self, own=share) if self.own else self

    def shared_splits(self) -> str | None:
        if self.own is None:
            return None
        count = sum(self.size_left(split, None) > 0 for split in self.split_order())
        if count >= self.own.world:
            return None
        return (
            f"There are fewer {self.split_name} ({count}) than ranks ({self.own.world}), so every rank goes through "
            f"them all and keeps a stride of the {self.row_name}s. {self.more_splits}"
        )

    def hinted(self, hints: Hints) -> tuple[Node, Hints]:
        return dataclasses.replace(self, mix_seed=hints.mix_seed) if hints.mix_seed else self, Hints()

    def lowered(self, batch_size: int) -> Node:
        return Stage((Scan((), self),), self.steps(), batch_size=batch_size)


@frozen
class Scan(Node):
    """The sequential part of a stream: says where the next rows lie."""

    source: FileStream
    afar: bool = dataclasses.field(default=False, kw_only=True)  # its splits are read by Ray tasks

    def label(self) -> str:
        source = self.source
        own = f" for rank {self.share.rank} of {self.share.world}" if self.share else ""
        mixing = f", mixing the {source.split_name}" if source.mix_seed else ""
        return f"{source.label()}: find {source.row_name}s{own}{mixing}{', on Ray' * self.afar}"

    def signature(self, rows_pinned: bool) -> str | None:
        return self.source.signature(rows_pinned)

    def describe(self, split: int, ordinal: int) -> str:
        return self.source.describe(split, ordinal)

    @property
    def share(self) -> Share | None:
        return self.source.own

    @property
    def reads_files(self) -> bool:
        return True

    def on_cluster(self) -> Node:
        """Each task would have to unpack a compressed file from its start."""
        with contextlib.suppress(StorageError):  # Reading reports it.
            if self.source.compression(self.source.files, 0):
                return self
        return dataclasses.replace(self, afar=True)

    def for_rank(self, share: Share) -> Node:
        return Scan((), dataclasses.replace(self.source, own=share)) if self.share else self

    def _splits(self, lap: int) -> Splits:
        return Splits(self.source.split_order(), self.source.size_left, self.source.mix_seed, lap)

    def reshare(self, states: Sequence[State | None], share: Share, lap: int) -> Dealt:
        return self._splits(lap).reshare(states, share)

    def open(self, scope: Scope, state: State | None) -> Cursor:
        if self.afar and not scope.inline:
            from stoker.formats.afar import Afar

            afar = Afar(self.source, scope)
            return dataclasses.replace(self._splits(scope.lap), foresee=afar.foresee).open(afar.open, self.share, state)

        def open_split(split: int, saved: State | None, strided: bool) -> Cursor:
            return self.source.open_split(split, saved, scope, strided)

        return self._splits(scope.lap).open(open_split, self.share, state)
