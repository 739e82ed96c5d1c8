"""A step: work on a chunk that is pure, and so can run anywhere, in any order, any number of times."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stoker.core.chunk import ORDINAL, PADDING, SEQ, SPLIT, Chunk, Columns
from stoker.core.frozen import frozen
from stoker.core.ragged import Array
from stoker.errors import DataError
from stoker.plan.node import Epochs, Node, StoredKey
from stoker.plan.role import Role
from stoker.runtime.context import Context
from stoker.runtime.usercode.turnstile import Turnstile


class Work(enum.Enum):
    TRIVIAL = enum.auto()  # next to nothing for each row
    NATIVE = enum.auto()  # columns, made without the GIL
    PYTHON = enum.auto()  # Python code for each row


class Overrides(NamedTuple):
    """What the user has fixed about where a step runs."""

    executor: str | None = None
    parallel_calls: int | None = None
    ahead: int | None = None
    isolated: bool = False  # it changes global state, so it runs in processes unless it is inline
    cores: int | None = None  # each call only computes, on this many, without the GIL


class StepTraits(NamedTuple):
    """What is true of a step. The defaults are those of Python code that makes one row from each, in this process."""

    work: Work = Work.PYTHON
    role: Role = Role.OTHER  # in the report
    keeps_rows: bool = True  # it drops none
    splittable: bool = True  # as in `Traits`
    epochs: Epochs | None = None  # set if its results differ from one epoch to the next
    movable: bool = False  # it may gain from worker processes. It is then pickled, as are its chunks
    makes_views: bool = False  # its results share the memory of its input, and its cost is for each chunk, not each row
    overrides: Overrides = Overrides()
    turnstiles: tuple[Turnstile, ...] = ()  # the guards of the user's functions and sequences that it calls


@frozen
class Step:
    """Work on one chunk. A subclass gives `stored_key`, `label` and `apply`, and any `traits` that are not usual."""

    @property
    def traits(self) -> StepTraits:
        return StepTraits()

    @property
    def stored_key(self) -> StoredKey:
        """The step's part of a cache's key. A step that only the planner makes needs none."""
        raise NotImplementedError

    def label(self) -> str:
        """Names the step in `explain`, in the report and in errors."""
        raise NotImplementedError

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        """Returns the results for a chunk, in order and with their tags. It may drop rows. Failed ones stay failed."""
        raise NotImplementedError

    def signature(self) -> str | None:
        """See `Node.signature`. A step that keeps every row has none."""
        return None

    def notes(self) -> Sequence[str]:
        """Returns further lines about the step, for `explain` and the report."""
        return ()


class Absorbing(Step):
    """A step that does the work of its neighbours better than they do, as a JPEG decoder does that of a crop."""

    def joined(self, following: Step) -> Step | None:
        """Returns one step that gives what this and the next do, for less work."""
        raise NotImplementedError

    def narrowed(self, parent: Node) -> Node:
        """Returns the step's input, relieved of work that this step does better itself."""
        raise NotImplementedError

    def filling(self, batch_size: int) -> Step | None:
        """Returns this step as one that makes columns, if it can, for chunks that are whole batches of this size."""
        raise NotImplementedError


class Unplaced(DataError):
    """Damage that a step has found in a row. It becomes a `DataError` that says where the row came from."""


class Place(str):
    """The description of an element that lies in a file, with the path and position that a `DataError` states."""

    where: dict[str, Any]

    @staticmethod
    def of(text: str, path: str, **position: int) -> Place:
        place = Place(text)
        place.where = {"path": str(path), **position}
        return place


@frozen
class StageTask:
    """The task of a stage. It holds nothing of the pipeline before it, since it may be sent to a worker."""

    steps: tuple[Step, ...]
    sliced: bool = False  # The consumer slices its results into batches, and should find their strings made.

    def __call__(self, chunk: Chunk, context: Context) -> Iterator[Chunk]:
        """Runs the steps. What one of them leaves unfinished follows as further results."""
        return self._from(0, chunk, context, chunk.tags[:, SEQ], 0)

    def _from(self, first: int, chunk: Chunk, context: Context, seqs: Array, unfinished: int) -> Iterator[Chunk]:
        """Runs the steps from `first` on. `unfinished` counts rows of the task's input, which has these `seqs`.

        A step's own count will not do: an earlier step may have dropped rows, and a worker gives only the first
        result, after which that many rows of the input are sent again.
        """
        chunk.unfinished = 0  # A step may return its input, which must not seem to have stopped early again.
        for number in range(first, len(self.steps)):
            while chunk and (result := _measured(self.steps[number], chunk, context)).unfinished:
                chunk = chunk.take(slice(-result.unfinished, None))
                seqs = seqs.copy()  # A reader may renumber results in place. A copy lets go of the GIL, so it is late.
                left = len(seqs) - int(seqs.searchsorted(chunk.seq(0)))
                yield from self._from(number + 1, result, context, seqs, left)
            chunk = result if chunk else chunk
        if self.sliced and isinstance(chunk.block, Columns):
            chunk.block.materialize()
        chunk.unfinished = unfinished
        yield chunk


def run_step(step: Step, source: Node, chunk: Chunk, context: Context) -> Chunk:
    """Applies a step to rows of `source`, measures it, and names the elements for which it failed."""
    chunk = _measured(step, chunk, context)
    name_failures(source, chunk)
    return chunk


def _measured(step: Step, chunk: Chunk, context: Context) -> Chunk:
    return context.statistics.meter(step).measure(step.apply, chunk, context)


def name_failures(source: Node, chunk: Chunk) -> None:
    for row, failure in chunk.failures.items():
        if failure.stage and not failure.element:
            split, ordinal = chunk.tags.item(row, SPLIT), chunk.tags.item(row, ORDINAL)
            element = "padding" if split == PADDING else source.describe(split, ordinal)
            error = failure.error
            if isinstance(error, Unplaced):
                error = DataError(f"{element}: {error}", **element.where if isinstance(element, Place) else {})
            chunk.failures[row] = dataclasses.replace(failure, error=error, element=str(element))
