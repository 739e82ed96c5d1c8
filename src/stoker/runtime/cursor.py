"""A cursor is a running, sequential part of a pipeline. These are the general ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stoker import _native
from stoker.core.chunk import Chunk, State, StateAt
from stoker.core.ragged import Array
from stoker.runtime.statistics import Meter

MOST_PASSED_OVER = 8192  # rows that are read at once only to be dropped


class Cursor(ABC):
    """A running, sequential part of a pipeline, which one thread reads at a time.

    It takes from its input no more than the rows asked for need. It raises only where the stream cannot go on, and only
    after it has given all the rows before.
    """

    meter: Meter | None = None
    works = True  # If not, the work that it starts is metered where that runs.
    _held: Chunk | None = None
    _ended = False

    @abstractmethod
    def _next(self, most: int) -> Chunk | None:
        """The next rows, or None at the end. There may be none, or more than `most`."""

    def read(self, most: int) -> Chunk | None:
        """Returns from 1 to `most` rows, or None at the end."""
        chunk, self._held = self._held, None
        while chunk is None or not len(chunk.tags):
            if self._ended:
                return None
            chunk = self.meter.measure(self._next, most) if self.meter else self._next(most)
            self._ended = chunk is None
        return chunk if len(chunk.tags) <= most else self.keep(chunk, most)

    def is_ready(self) -> bool:
        """True if a read is known not to wait."""
        return bool(self._held)

    def keep(self, chunk: Chunk, count: int) -> Chunk:
        """Returns the first `count` rows of the chunk that was just read, and puts the rest back."""
        if count >= len(chunk.tags):
            return chunk
        rest = chunk.take(slice(count, None))
        self._held = Chunk.join([rest, self._held]) if self._held else rest
        return chunk.take(slice(count))

    def read_groups(self, size: int, most: int, check: Callable[[int, int], None] | None = None) -> Chunk | None:
        """From 1 to `most` whole groups of `size` rows, or the last rows if they are fewer.

        `check` is told the rows and the bytes of a group while it is put together.
        """
        chunk = self.read(size * most)
        if chunk is None:
            return None
        count = len(chunk)
        if count >= size:
            return self.keep(chunk, count - count % size)
        parts, held = [chunk], chunk.nbytes() if check else 0
        while count < size and (chunk := self.read(size - count)):
            parts.append(chunk)
            count += len(chunk)
            if check:
                check(count, held := held + chunk.nbytes())
        return Chunk.join(parts)


class Empty(Cursor):
    def _next(self, most: int) -> Chunk | None:
        return None


class MappedCursor(Cursor):
    """Passes each chunk of `source` through `change`."""

    def __init__(self, source: Cursor, change: Callable[[Chunk], Chunk]) -> None:
        self._source, self._change = source, change

    def _next(self, most: int) -> Chunk | None:
        chunk = self._source.read(most)
        return chunk and self._change(chunk)


class Labelled(Cursor):
    """Wraps each state of `source` with the same fields."""

    def __init__(self, source: Cursor, **fields: object) -> None:
        self._source, self._fields = source, fields

    def _next(self, most: int) -> Chunk | None:
        if chunk := self._source.read(most):
            fields, inner = self._fields, chunk.state_at
            chunk.state_at = lambda seq: fields | {"input": inner(seq)}
        return chunk


class Wanted(NamedTuple):
    """The rows that a resumed buffer reads again: those with these sequence numbers, and all from `until` on."""

    seqs: Array  # sorted
    until: int | None  # with None, nothing after them either


class Only(Cursor):
    def __init__(self, source: Cursor, wanted: Wanted) -> None:
        self._source, self._seqs, self._ends = source, wanted.seqs, wanted.until is None
        self._until = int(wanted.seqs.max(initial=-1)) + 1 if wanted.until is None else wanted.until
        self._next_seq = int(wanted.seqs.min(initial=self._until - 1))

    def _next(self, most: int) -> Chunk | None:
        if self._next_seq >= self._until:
            return None if self._ends else self._source.read(most)
        # Asks for the whole stretch that holds `most` wanted rows, so that it can be passed over in one go.
        ahead = self._seqs[np.searchsorted(self._seqs, self._next_seq) :][:most]
        chunk = self._source.read((int(ahead[-1]) + 1 if len(ahead) else self._until) - self._next_seq)
        if chunk is None:
            return None
        self._next_seq = chunk.seq(-1) + 1
        seqs = chunk.seqs()
        within = self._seqs[np.searchsorted(self._seqs, seqs[0]) : np.searchsorted(self._seqs, self._next_seq)]
        return chunk.where(np.isin(seqs, within) | ((seqs >= self._until) & (not self._ends)))


class Chain(Cursor):
    """The rows of one cursor after another. `open_part(number, state)` gives each, or None after the last."""

    def __init__(
        self,
        open_part: Callable[[int, State | None], Cursor | None],
        state: State | None,
        *,
        endless: bool = False,
        fields: State | None = None,
    ) -> None:
        """`fields` are added to each state."""
        state = state or {"part": 0, "base": 0, "next": 0, "input": None}
        self._open_part, self._fields = open_part, fields or {}
        self._endless = endless  # then an empty part is the last, or nothing would ever return
        self._number: int = state["part"]
        self._base: int = state["base"]
        self._next_seq: int = state["next"]
        self._queued: list[State | None] = state.get("queued", [])  # later parts that other ranks had begun
        self._is_empty = state["input"] is None
        self._part = open_part(self._number, state["input"])

    def _next(self, most: int) -> Chunk | None:
        if self._part is None:
            return None
        while (chunk := self._part.read(most)) is None:
            if self._endless and self._is_empty:
                return None
            saved, *self._queued = self._queued or [None]
            self._number, self._base, self._is_empty = self._number + 1, self._next_seq, saved is None
            self._part = self._open_part(self._number, saved)
            if self._part is None:
                return None
        _native.set_seqs(chunk.tags, 1, self._base, 0)
        base, inner = self._base, chunk.state_at
        fields: State = {"part": self._number, "base": base} | ({"queued": self._queued} if self._queued else {})
        fields |= self._fields
        chunk.state_at = lambda seq: fields | {"next": seq, "input": inner(seq - base)}
        self._next_seq, self._is_empty = chunk.seq(-1) + 1, False
        return chunk


class RoundRobin(Cursor):
    """One row from each of `count` lanes in turn. `open_lane(number, state)` gives each."""

    def __init__(self, open_lane: Callable[[int, State | None], Cursor], count: int, state: State | None) -> None:
        lanes = state["lanes"] if state else [(number, None) for number in range(count)]
        self._lanes = [(number, open_lane(number, saved)) for number, saved in lanes]
        self._next_seq: int = state["next"] if state else 0

    def _next(self, most: int) -> Chunk | None:
        if not self._lanes:
            return None
        share = -(-most // len(self._lanes))
        live = [(number, lane, chunk) for number, lane in self._lanes if (chunk := lane.read(share))]
        self._lanes = [(number, lane) for number, lane, _ in live]
        if not live:
            return None
        rounds = min(len(chunk) for _, _, chunk in live)
        chunks = [lane.keep(chunk, rounds) for _, lane, chunk in live]
        lanes = [(number, chunk.seqs(), chunk.state_at) for (number, _, _), chunk in zip(live, chunks, strict=True)]
        merged = Chunk.join(chunks).take(np.arange(rounds * len(live)).reshape(-1, rounds).T.ravel())
        _native.set_seqs(merged.tags, 0, self._next_seq, 1)
        merged.state_at = _lanes_state_at(self._next_seq, lanes)
        self._next_seq += len(merged)
        return merged


def _lanes_state_at(first: int, lanes: list[tuple[int, Array, StateAt]]) -> StateAt:
    def state_at(seq: int) -> State:
        rounds, turn = divmod(seq - first, len(lanes))
        states = [
            [number, state_after(inner, seqs, rounds + (place < turn))]
            for place, (number, seqs, inner) in enumerate(lanes)
        ]
        return {"next": seq, "lanes": states[turn:] + states[:turn]}

    return state_at


def counting_state_at(field: str, before: int, counted: Sequence[int] | Array, inner: StateAt) -> StateAt:
    """Wraps each state of `inner` with a count: `before`, plus the `counted` sequence numbers that it is past."""
    return lambda seq: {field: before + int(np.searchsorted(counted, seq)), "input": inner(seq)}


def state_after(state_at: StateAt, seqs: Array, rows: int) -> State | None:
    """The state once the first `rows` of a chunk with these sequence numbers have been taken."""
    return state_at(int(seqs[rows - 1]) + 1 if rows else int(seqs[0]))
