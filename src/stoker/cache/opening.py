"""Finds the folder that holds a key's elements as they are now.

Nothing is overwritten, since other processes may be reading it. A cache that is out of date leads to another folder,
whose name every process works out alike: from a file that has changed, from a plan that cannot finish another's fill,
or from how often dropped elements have been tried again with success.
"""

from __future__ import annotations

import contextlib
import dataclasses
from bisect import bisect_right
from hashlib import sha256

from stoker.cache.disk import DiskStore
from stoker.cache.dropped import Dropped, any_succeeds, computed_again, may_drop
from stoker.cache.folder import RETRIES, CacheFolder
from stoker.cache.guard import Guard
from stoker.cache.upstream import NewScope, Upstream
from stoker.plan.node import Scope
from stoker.plan.tree import chain_label


def _derived(key: str, *reason: object) -> str:
    return sha256(ascii((key, *reason)).encode()).hexdigest()


class Opening:
    """Opens the stores on disk that belong to one key."""

    def __init__(self, path: str, key: str, upstream: Upstream, guard: Guard) -> None:
        self._path, self._key, self._upstream, self._guard = path, key, upstream, guard
        self._label = chain_label(upstream.written)

    def store(self, retries: int) -> DiskStore:
        key = _derived(self._key, retries) if retries else self._key
        while True:
            store = DiskStore(CacheFolder.of(self._path, key).path, self._label, self._guard, retries)
            if (change := store.changed_file() or self._other_plan(store)) is None:
                return store
            key = _derived(key, *change)

    def _other_plan(self, store: DiskStore) -> tuple[int] | None:
        """Returns this plan's checksum if another has begun to fill the store. It may have had another order."""
        if store.is_whole() or self._upstream.positional:
            return None
        plans = {point.state()["plan"] for point in store.coverage.checkpoints()}
        return (self._upstream.checksum,) if plans and self._upstream.checksum not in plans else None

    def latest_store(self, new_scope: NewScope) -> DiskStore:
        """Opens the newest store. Dropped elements are tried again, unless another process, such as a rank, uses it."""
        if not any(map(may_drop, self._upstream.written.walk())):
            return self.store(0)
        first = CacheFolder.of(self._path, self._key)
        use = first.use()
        with use.alone() as is_alone:
            store = self.store(first.get(RETRIES).get("retries", 0))
            if is_alone and (newer := self._retried(store, new_scope)):
                with contextlib.suppress(OSError):
                    first.write(RETRIES, {"retries": newer.retries})
                    store = newer
        store.use = use
        return store

    def _retried(self, store: DiskStore, new_scope: NewScope) -> DiskStore | None:
        """Returns the successor of `store` if a dropped element now succeeds, and else None."""
        upstream = self._upstream
        if not (dropped := [one for one in store.losses.dropped.values() if one.plan == upstream.checksum]):
            return None
        newer, scope = self.store(store.retries + 1), new_scope(False)
        newer.start_over()  # A process may have been killed while it made this.
        if any(one.killed for one in dropped):
            scope.resources.settings = dataclasses.replace(scope.resources.settings, executor="processes")
        upstream.address.lead_to(newer.opened)
        can_insert = store.is_whole() and all(one.position is not None for one in dropped)
        try:
            with self._guard.computing():
                if can_insert:
                    return newer if self._insert(store, newer, dropped, scope) else None
                return newer if any_succeeds(upstream.planned, dropped, scope) else None
        except Exception:  # The source cannot be read now, so those elements still fail.
            return None
        finally:
            scope.lifetime.close()
            newer.settle()
            store.opened.add(newer.opened.notes)

    def _insert(self, store: DiskStore, newer: DiskStore, dropped: list[Dropped], scope: Scope) -> bool:
        """Makes `newer` hold the elements of `store`, with those that now succeed in their places."""
        waiting = {one.seq: one for one in sorted(dropped, key=lambda one: one.seq)}
        inserted: list[int] = []
        skipped = dict(store.losses.skipped)
        for chunk in computed_again(self._upstream.planned, list(waiting.values()), scope):
            if chunk.failures:  # It gets further, and then stops the pipeline. A new fill will say so.
                newer.start_over()
                return True
            for row, seq in enumerate(chunk.seqs().tolist()):
                one = waiting.pop(seq)
                assert one.position is not None
                newer.put(one.position + len(inserted), chunk.block.take(slice(row, row + 1)), 1)
                inserted.append(one.position)
                skipped.pop((one.stage, one.element), None)
        if not inserted:
            return False
        healed = sorted({one.seq for one in dropped} - waiting.keys())
        left = [one._replace(position=(one.position or 0) + bisect_right(healed, m)) for m, one in waiting.items()]
        newer.inherit(store, inserted, skipped, left)
        return not newer.trouble
