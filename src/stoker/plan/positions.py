"""Runs a node with random access: a counter gives positions, and a pure step fetches their rows."""

from __future__ import annotations

from stoker.plan.node import Node, Scope, frozen
from stoker.plan.signature import signature_of
from stoker.plan.stage import Apply, Stage
from stoker.plan.step import Overrides, Step, Work
from stoker.runtime.chunk import Chunk, Nothing, State, new_tags
from stoker.runtime.cursor import Cursor
from stoker.runtime.run import Context

_MOST_POSITIONS = 1 << 20


def by_position(subject: Node, batch_size: int) -> Stage:
    step = Gather(subject)
    return Stage((Positions((), subject),), (step,), step.overrides, batch_size)


@frozen
class Gather(Step):
    subject: Node

    def label(self) -> str:
        return chain_label(self.subject)

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return self.subject.gather(chunk.tags, context)

    @property
    def work(self) -> Work:
        nodes = list(self.subject.walk())
        if any(node.python for node in nodes):
            return Work.PYTHON
        return Work.NATIVE if any(node.reads_data for node in nodes) else Work.TRIVIAL

    @property
    def overrides(self) -> Overrides:
        """The most cautious of those of the functions inside."""
        inside = [node.step.overrides for node in self.subject.walk() if isinstance(node, Apply)]
        if any(node.inline for node in self.subject.walk()):
            return Overrides("inline")
        calls = [given.parallel_calls for given in inside if given.parallel_calls]
        return Overrides(parallel_calls=min(calls, default=None))


def chain_label(node: Node) -> str:
    """The calls that made a node, as the user wrote them."""
    return f"{chain_label(node.parent)}.{node.label()}" if node.parents else node.label()


@frozen
class Positions(Node):
    subject: Node
    shown = False

    def label(self) -> str:
        return "positions"

    def signature(self, rows_pinned: bool) -> str | None:
        return f"by position: {'.'.join(signature_of(self.subject, rows_pinned=True))}"

    def describe(self, split: int, ordinal: int) -> str:
        return self.subject.describe(split, ordinal)

    def open(self, scope: Scope, state: State | None) -> Cursor:
        return _Counter(self.subject, scope, state["position"] if state else 0)


class _Counter(Cursor):
    def __init__(self, subject: Node, scope: Scope, position: int) -> None:
        self._subject, self._scope, self._position = subject, scope, position
        self._length: int | None = None

    def _next(self, most: int) -> Chunk | None:
        if self._length is None:
            for node in self._subject.walk():
                node.prepare(self._scope)
            self._length = self._subject.length() or 0
        count = min(most, self._length - self._position, _MOST_POSITIONS)
        if count <= 0:
            return None
        tags = new_tags(count, 0, self._position, self._scope.lap)
        self._position += count
        return Chunk(Nothing(), tags, trail=_trail)


def _trail(mark: int) -> State:
    return {"position": mark}
