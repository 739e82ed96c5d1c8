"""A step: work on a chunk that is pure, and so can run anywhere, in any order, any number of times."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

from stoker.plan.node import Epochs, Node
from stoker.runtime.chunk import ORDINAL, PADDING, SPLIT, Chunk
from stoker.runtime.frozen import frozen
from stoker.runtime.run import Context


class Work(enum.Enum):
    TRIVIAL = enum.auto()  # next to nothing for each row
    NATIVE = enum.auto()  # columns, made without the GIL
    PYTHON = enum.auto()  # Python code for each row


class Overrides(NamedTuple):
    """What the user has fixed about where a step runs."""

    executor: str | None = None
    parallel_calls: int | None = None
    ahead: int | None = None


@frozen
class Step:
    def label(self) -> str:
        raise NotImplementedError

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        """Keeps the order and the marks of the rows, and may drop some. A failed row stays failed."""
        raise NotImplementedError

    def signature(self) -> str | None:
        """See `Node.signature`. A step that keeps every row has none."""
        return None

    @property
    def keeps_rows(self) -> bool:
        return True

    @property
    def passes_split(self) -> bool:
        """See `Node.passes_split`."""
        return True

    @property
    def work(self) -> Work:
        return Work.PYTHON

    @property
    def movable(self) -> bool:
        """It may gain from worker processes. It is then pickled, as are its chunks, going and coming."""
        return False

    @property
    def overrides(self) -> Overrides:
        return Overrides()

    @property
    def epochs(self) -> Epochs | None:
        return None


def run_step(step: Step, source: Node, chunk: Chunk, context: Context) -> Chunk:
    """Applies a step to rows of `source`, measures it, and names the elements for which it failed."""
    chunk = context.statistics.meter(step).measure(step.apply, chunk, context)
    for row, failure in chunk.failures.items():
        if failure.stage and not failure.element:
            split, ordinal = chunk.tags.item(row, SPLIT), chunk.tags.item(row, ORDINAL)
            element = "padding" if split == PADDING else source.describe(split, ordinal)
            chunk.failures[row] = dataclasses.replace(failure, element=element)
    return chunk
