"""Operators that make one element out of several."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.operators.calling import failure_for
from stoker.operators.collate import collate, pack_numbers
from stoker.plan.node import ENDLESS, Hints, Node, Scope, frozen
from stoker.plan.stage import Stage
from stoker.plan.step import Step, Work, run_step
from stoker.runtime.chunk import ORDINAL, Block, Chunk, Columns, Failure, Index, Rows, State, Trail
from stoker.runtime.cursor import Cursor, state_after
from stoker.runtime.ragged import Array
from stoker.runtime.run import Context


class Groups(Block):
    """Each row is a run of the rows of `members`."""

    def __init__(self, members: Block, count: int, bounds: Sequence[tuple[int, int]]) -> None:
        self.members, self.count, self.bounds = members, count, bounds

    def take(self, index: Index) -> Block:
        bounds = self.bounds[index] if isinstance(index, slice) else [self.bounds[row] for row in index.tolist()]
        return Groups(self.members, self.count, bounds)

    def nbytes(self) -> int:
        return self.members.nbytes() * sum(stop - start for start, stop in self.bounds) // self.count


def grouped(chunk: Chunk, starts: Sequence[int]) -> Chunk:
    """A group has the tags of its first row, and fails as its first failed row does."""
    failures: dict[int, Failure] = {}
    for row, failure in sorted(chunk.failures.items()):
        group = int(np.searchsorted(starts, row, "right")) - 1
        first = failures.setdefault(group, failure)
        if failure.fatal > first.fatal or failure.counts < first.counts:
            failures[group] = dataclasses.replace(first, counts=False, fatal=first.fatal or failure.fatal)
    bounds = list(zip(starts, [*starts[1:], len(chunk)], strict=True))
    return Chunk(Groups(chunk.block, len(chunk), bounds), chunk.tags.take(starts, axis=0), failures)


@frozen
class Collate(Step):
    call: str
    ready: bool = False  # each chunk of the input is whole batches, in columns

    def label(self) -> str:
        return f"{self.call}: {'slice' if self.ready else 'stack'}"

    @property
    def work(self) -> Work:
        return Work.TRIVIAL if self.ready else Work.PYTHON

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        groups = chunk.block
        assert isinstance(groups, Groups)
        if not chunk.failures and (numbers := _as_numbers(groups)) is not None:
            return Chunk(Rows([numbers[start:stop] for start, stop in groups.bounds], numbers.nbytes), chunk.tags)
        batches: list[Any] = [None] * len(chunk)
        for row, (start, stop) in enumerate(groups.bounds):
            if row not in chunk.failures:
                members = groups.members
                if stop - start < groups.count:
                    members = members.take(slice(start, stop))
                try:
                    batches[row] = self._batch(members, context)
                except Exception as error:
                    chunk.failures[row] = failure_for(error, self.call)
        return Chunk(Rows(batches, groups.nbytes()), chunk.tags, chunk.failures)

    def _batch(self, members: Block, context: Context) -> Any:
        if isinstance(members, Columns):
            return members.layout.build(members.leaves)
        return collate(members.rows(), context.pool)


def _as_numbers(groups: Groups) -> Array | None:
    """All the members as one array, if they are plain numbers. Stacking so few bytes batch by batch would
    cost more than making them."""
    return pack_numbers(groups.members.items) if isinstance(groups.members, Rows) else None


@frozen
class Batch(Node):
    size: int
    drop_remainder: bool
    collate: Collate

    def label(self) -> str:
        return self.collate.call

    def signature(self, rows_pinned: bool) -> str | None:
        return self.label() if rows_pinned else "batch"

    def describe(self, split: int, ordinal: int) -> str:
        return f"the batch that starts at {self.parent.describe(split, ordinal)}"

    def length(self) -> int | None:
        length = self.parent.length()
        if length is None or length == ENDLESS:
            return length
        return length // self.size if self.drop_remainder else -(-length // self.size)

    def obstacle(self) -> str | None:
        return self.parent.obstacle()

    @property
    def python(self) -> bool:
        return True

    def hinted(self, hints: Hints) -> tuple[Node, Hints]:
        # An ignore_errors further on should cost a bad element, and not the good ones in its batch.
        node = self.over(hints.drop_errors(self.parent)) if hints.drop_errors else self
        return node, Hints(self.size)

    def lowered(self, batch_size: int) -> Node:
        ready = self.parent.buffered and self.parent.granule == self.size > 1
        return Stage((Regroup(self.parents, self),), (dataclasses.replace(self.collate, ready=ready),))

    def gather(self, tags: Array, context: Context) -> Chunk:
        firsts = tags[:, ORDINAL] * self.size
        sizes = np.minimum((self.parent.length() or 0) - firsts, self.size)
        starts = np.cumsum(sizes) - sizes
        members = np.repeat(tags, sizes, axis=0)
        members[:, ORDINAL] = np.repeat(firsts - starts, sizes) + np.arange(len(members))
        return run_step(self.collate, self, grouped(self.parent.gather(members, context), starts.tolist()), context)


@frozen
class Regroup(Node):
    """The sequential half of a batch: cuts a stream into groups, for `Collate` to stack in parallel.

    It keeps no state of its own, which is why a state still fits after the batch size has changed.
    """

    batch: Batch

    def label(self) -> str:
        return f"{self.batch.label()}: group"

    def signature(self, rows_pinned: bool) -> str | None:
        return self.batch.signature(rows_pinned)

    def describe(self, split: int, ordinal: int) -> str:
        return self.batch.describe(split, ordinal)

    @property
    def buffered(self) -> bool:
        return self.parent.buffered

    def open(self, scope: Scope, state: State | None) -> Cursor:
        return _Grouping(self.batch, scope.open(self.parent, state))


class _Grouping(Cursor):
    def __init__(self, batch: Batch, source: Cursor) -> None:
        self._batch, self._source = batch, source

    def _next(self, most: int) -> Chunk | None:
        size = self._batch.size
        chunk = self._source.read_groups(size, most)
        if chunk is None or (len(chunk) < size and self._batch.drop_remainder and not chunk.failures):
            return None
        groups = grouped(chunk, range(0, len(chunk), size))
        groups.trail = _groups_trail(chunk.marks(), size, chunk.trail)
        return groups


def _groups_trail(marks: Array, size: int, inner: Trail) -> Trail:
    """A group's mark is that of its first row, so the mark just after it stands for the end of the group."""

    def trail(mark: int) -> State:
        group = int(np.searchsorted(marks[::size], mark))
        return state_after(inner, marks, min(group * size, len(marks)))

    return trail
