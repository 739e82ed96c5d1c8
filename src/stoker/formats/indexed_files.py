"""Files that get an index once it is needed, and the base of their sources. Datasets made from one source share it."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from stoker.formats.streams import FileStream
from stoker.formats.tfrecord.index import RecordIndex
from stoker.plan.node import Node, Scope
from stoker.runtime.frozen import frozen
from stoker.runtime.lifetime import Lifetime
from stoker.runtime.shares import Share
from stoker.storage.files import Files, Version

Index = TypeVar("Index", bound=RecordIndex)


class IndexedFiles(Files, Generic[Index]):
    kind: type[Index]
    options_decide_rows = False

    def __init__(self, paths: Sequence[str], versions: Sequence[Version], folder: str | None) -> None:
        super().__init__(paths, versions)
        self._folder = folder
        self._index: Index | None = None
        self._lock = threading.Lock()
        self._charged: weakref.WeakSet[Lifetime] = weakref.WeakSet()

    def options(self) -> tuple[Any, ...]:
        return (self._folder,)

    def __reduce__(self) -> tuple[Any, ...]:
        """With the index, or each worker on another machine would scan every file."""
        return *super().__reduce__(), {"_index": self._index}

    def index(self) -> Index:
        return self._index or self._built(lambda: None)

    def prepare(self, scope: Scope) -> None:
        """Builds the index in a way that closing the pass interrupts, and charges its memory to the pass."""
        ledger, whole = scope.resources.ledger, scope.lifetime.root
        index = self._index or self._built(scope.lifetime.check, ledger.budget // 8)
        if whole not in self._charged:
            self._charged.add(whole)
            ledger.account(whole).hold(index.nbytes)

    def _built(self, *how: Any) -> Index:
        with self._lock:
            self._index = self._index or self.kind(self, self._folder, *how)
            return self._index


@frozen
class IndexableStream(FileStream):
    """It is streamed, with no scan, unless the pipeline asks for random access or `index=` is given."""

    files: IndexedFiles[Any]
    uses_index: bool = dataclasses.field(compare=False, kw_only=True)

    more_splits = "Write more files, or pass index= or shuffle() to split by position."

    def length(self) -> int | None:
        return self.files.index().count if self.uses_index else None

    def prepare(self, scope: Scope) -> None:
        if self.uses_index:
            self.files.prepare(scope)

    def obstacle(self) -> str | None:
        # Only the first few files, since each costs a read. Building the index checks the others.
        files = self.files.of(self.files.paths[: 0 if self.uses_index else 32], *self.files.options())
        for number, path in enumerate(files.paths):
            if method := self.compression(files, number):
                return f"{path} is compressed with {method}"
        return None

    @property
    def gathers(self) -> bool:
        return self.uses_index and self.mix_seed is None

    def indexed(self) -> Node:
        return self if self.uses_index else dataclasses.replace(self, uses_index=True)

    def by_split(self, share: Share) -> Node | None:
        return dataclasses.replace(self, own=share, uses_index=False)
