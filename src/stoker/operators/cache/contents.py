"""Ties a store to one version of the pipeline before it. All datasets that are made from one `cache()` share it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from stoker.operators.cache.disk import DiskStore
from stoker.operators.cache.folder import Folder
from stoker.operators.cache.memory import MemoryStore
from stoker.operators.cache.store import Store
from stoker.operators.cache.upstream import Upstream
from stoker.operators.distribute import Distribute
from stoker.plan.fingerprint import fingerprint
from stoker.plan.node import Node, Scope
from stoker.plan.positions import chain_label
from stoker.runtime.shares import Share

# Looking at very many input files is slow, and `dataset[i]` asks each time. So a slow look holds for a while.
_SLOW_LOOK_SECONDS = 0.05
_LOOK_SPACING = 20


class Contents:
    def __init__(self, source: Node, path: str | None, version: object) -> None:
        self.source, self.path, self.version = source, path, version
        self.in_order = Upstream(source)
        self.filled_before = False
        self.spoiled: tuple[int, bool] | None = None  # where the stream failed and went on, and whether that was told
        self.scopes: list[Scope] = []  # of the passes that are reading it by position
        self._store: Store | None = None
        self._inputs_changed: Callable[[], bool] = lambda: False
        self._look_at = 0.0
        self._newer: Contents | None = None
        self._ranks: dict[Share, Contents] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """With the store, so that another process need not arrive at the same key."""
        return Contents, (self.source, self.path, self.version), {"_store": self.store}

    @functools.cached_property
    def by_position(self) -> Upstream:
        """With an index, if that lets several processes share the fill. After `distribute` it would change the rows."""
        if self.in_order.positional or self.source.share or self.source.obstacle():
            return self.in_order
        indexed = Upstream(self.source.indexed())
        # An index would fill a cache further up before its length could be told.
        only_readers = not any(hasattr(node, "contents") for node in self.source.walk())
        return indexed if indexed.positional and only_readers else self.in_order

    @property
    def store(self) -> Store:
        if (store := self._store) is None:
            with self._lock:
                store = self._store = self._store or self._open()
        return store

    def _open(self) -> Store:
        if self.path is None:
            return MemoryStore()
        key, self._inputs_changed = fingerprint(self.in_order.written.pinned(), self.version, outputs=[self.path])
        return DiskStore(Folder.of(self.path, key).path, chain_label(self.source))

    def current(self) -> Contents:
        """Itself, or its successor if the inputs have changed."""
        with self._lock:
            if self._newer:
                self._newer = self._newer.current()
            elif (source := self.source.pinned()) is not self.source or self._is_stale():
                if self.path is None:
                    self._store = None
                self._newer = Contents(source, self.path, self.version)
            return self._newer or self

    def _is_stale(self) -> bool:
        if (start := monotonic()) < self._look_at:
            return False
        changed = self._inputs_changed()
        if (seconds := monotonic() - start) > _SLOW_LOOK_SECONDS:
            self._look_at = start + _LOOK_SPACING * seconds
        return changed

    def enter(self, scope: Scope) -> None:
        """So that a task which finds rows missing can have them made with its own loader's settings."""

        def leave() -> None:
            with contextlib.suppress(ValueError):
                self.scopes.remove(scope)

        self.scopes.append(scope)
        scope.lifetime.on_stop(leave)

    def for_rank(self, share: Share) -> Contents:
        if self.source.share in (None, share):
            return self
        with self._lock:
            if share not in self._ranks:
                self._ranks[share] = Contents(_as_rank(self.source, share), self.path, self.version)
            return self._ranks[share]


def _as_rank(node: Node, share: Share) -> Node:
    """`Node.for_rank` for a pipeline that has not been planned."""
    if isinstance(node, Distribute):
        return dataclasses.replace(node, given=tuple(share), found=share)  # type: ignore[arg-type]
    return node.over(*(_as_rank(parent, share) for parent in node.parents)) if node.parents else node.for_rank(share)
