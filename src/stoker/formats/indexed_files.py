"""Files that get an index once it is needed. Datasets made from one source share it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from stoker.formats.tfrecord.index import RecordIndex
from stoker.plan.node import Scope
from stoker.runtime.lifetime import Lifetime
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
