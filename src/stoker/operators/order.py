"""Operators that choose rows by their place: arithmetic with random access, and counting on a stream."""

from __future__ import annotations

import dataclasses

import numpy as np

from stoker import _native
from stoker.plan.node import ENDLESS, Epochs, Hints, Node, Scope, frozen
from stoker.runtime.chunk import ORDINAL, Chunk, State, Trail
from stoker.runtime.cursor import Chain, Cursor
from stoker.runtime.ragged import Array
from stoker.runtime.run import Context


@frozen
class Reorder(Node):
    def obstacle(self) -> str | None:
        return self.parent.obstacle()

    @property
    def picks_positions(self) -> bool:
        return True

    @property
    def gathers(self) -> bool:
        return self.parent.gathers


@frozen
class FullShuffle(Reorder):
    seed: int
    key: int
    reshuffle: bool
    counter: Epochs = dataclasses.field(default_factory=Epochs)

    def label(self) -> str:
        return shuffle_label(None, self.seed, self.reshuffle)

    def length(self) -> int | None:
        return self.parent.length()

    @property
    def epochs(self) -> Epochs | None:
        return self.counter if self.reshuffle else None

    @property
    def gathers(self) -> bool:
        return True

    def gather(self, tags: Array, context: Context) -> Chunk:
        _native.permute(tags, self.length() or 0, self.key, self.reshuffle)
        return self.parent.gather(tags, context)


def shuffle_label(buffer_size: int | None, seed: int, reshuffle: bool) -> str:
    given = [
        str(buffer_size or ""),
        f"seed={seed}" if seed else "",
        "" if reshuffle else "reshuffle_each_iteration=False",
    ]
    return f"shuffle({', '.join(filter(None, given))})"


@frozen
class Repeat(Reorder):
    count: int | None
    salt: int  # tells its passes from those of another repeat

    def label(self) -> str:
        return f"repeat({'' if self.count is None else self.count})"

    def signature(self, rows_pinned: bool) -> str | None:
        return self.label() if rows_pinned else "repeat"

    def length(self) -> int | None:
        length = self.parent.length()
        if self.count == 0 or length is None:
            return 0 if self.count == 0 else None
        return min(length * (self.count or ENDLESS), ENDLESS)

    @property
    def endless(self) -> bool:
        return self.count is None or (self.count > 0 and self.parent.endless)

    def hinted(self, hints: Hints) -> tuple[Node, Hints]:
        return self, dataclasses.replace(hints, batch_size=1)

    def gather(self, tags: Array, context: Context) -> Chunk:
        passes, tags[:, ORDINAL] = np.divmod(tags[:, ORDINAL], self.parent.length() or 1)
        _native.mix_laps(tags, self.salt, passes)
        return self.parent.gather(tags, context)

    def open(self, scope: Scope, state: State | None) -> Cursor:
        def open_pass(number: int, saved: State | None) -> Cursor | None:
            if self.count is not None and number >= self.count:
                return None
            scope.lifetime.check()
            lap = _native.mix(_native.mix(scope.lap, self.salt), number) if number else scope.lap
            return dataclasses.replace(scope, lap=lap).open(self.parent, saved)

        return Chain(open_pass, state, endless=self.count is None)


@frozen
class Slice(Reorder):
    """The rows at `start`, `start + step`, ... before `stop`."""

    call: str
    start: int = 0
    stop: int | None = None
    step: int = 1

    def label(self) -> str:
        return self.call

    def length(self) -> int | None:
        length = self.parent.length()
        if self.stop is not None and length is not None:
            length = min(length, self.stop)
        if length is None or length == ENDLESS:
            return length
        return len(range(self.start, length, self.step))

    @property
    def endless(self) -> bool:
        return self.stop is None and self.parent.endless

    @property
    def gathers(self) -> bool:
        if self.parent.gathers or self.stop is not None:
            return self.parent.gathers
        # Jumping over batches beats making them, but an inline function must see every element.
        nodes = list(self.parent.walk())
        from_tables = all(node.gathers for node in nodes if not node.parents)
        return from_tables and self.obstacle() is None and not any(node.inline for node in nodes)

    def hinted(self, hints: Hints) -> tuple[Node, Hints]:
        return self, Hints(hints.batch_size if (self.start, self.step) == (0, 1) else 1)

    def gather(self, tags: Array, context: Context) -> Chunk:
        if (self.start, self.step) != (0, 1):
            tags[:, ORDINAL] = tags[:, ORDINAL] * self.step + self.start
        return self.parent.gather(tags, context)

    def open(self, scope: Scope, state: State | None) -> Cursor:
        return _Slicing(self, scope.child(), state)


class _Slicing(Cursor):
    def __init__(self, node: Slice, scope: Scope, state: State | None) -> None:
        self._node, self._lifetime = node, scope.lifetime
        self._seen: int = state["seen"] if state else 0
        self._source = scope.open(node.parent, state["input"] if state else None)

    def _next(self, most: int) -> Chunk | None:
        self._lifetime.check()
        node, seen = self._node, self._seen
        first = max(node.start, seen + (node.start - seen) % node.step)
        stop = min(first + (most - 1) * node.step + 1, ENDLESS if node.stop is None else node.stop)
        chunk = self._source.read(min(stop - seen, max(most, _MOST_SKIPPED))) if first < stop else None
        if chunk is None:
            self._lifetime.stop()
            return None
        counts = np.ones(len(chunk), bool)
        counts[[row for row, failure in chunk.failures.items() if not failure.counts]] = False
        chunk.trail = _counting_trail(seen, chunk.marks()[counts], chunk.trail)
        places = seen - 1 + np.cumsum(counts)
        self._seen = int(places[-1]) + 1
        return chunk.where(~counts | ((places >= first) & ((places - first) % node.step == 0)))


_MOST_SKIPPED = 8192


def _counting_trail(seen: int, counted: Array, inner: Trail) -> Trail:
    return lambda mark: {"seen": seen + int(np.searchsorted(counted, mark)), "input": inner(mark)}
