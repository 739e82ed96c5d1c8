"""Walks and rewrites of a whole pipeline. None of them recurses, so a pipeline may be as deep as a loop makes it."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from stoker.core.ragged import Array
from stoker.core.sharding import Shard
from stoker.plan.capabilities import Changeable, Indexable, Materialized, Sharded, Sink, Source
from stoker.plan.node import Node

Rewrite = Callable[[Node], Node]
Handed = TypeVar("Handed")
Result = TypeVar("Result")

_FRAMES_OF_A_LEVEL, _SPARE_FRAMES, _MOST_FRAMES = 12, 500, 16_000


def make_room_on_stack(root: Node) -> None:
    """Raises Python's recursion limit for a pipeline whose cursors, which call each other, could reach it."""
    frames = min(_SPARE_FRAMES + _FRAMES_OF_A_LEVEL * root.traits.nesting, _MOST_FRAMES)
    if frames > max(sys.getrecursionlimit(), 2 * _SPARE_FRAMES):
        sys.setrecursionlimit(frames)


def folded(
    root: Node, combine: Callable[[Node, list[Result]], Result], inputs: Callable[[Node], tuple[Node, ...]]
) -> Result:
    """Calls `combine` for each node, from the sources on, with the results for its `inputs`."""
    order, waiting = [], [root]
    while waiting:
        node = waiting.pop()
        waiting += (own := inputs(node))
        order.append((node, len(own)))
    results: list[Result] = []
    for node, count in reversed(order):
        first = len(results) - count
        results[first:] = [combine(node, results[first:])]
    return results[0]


def parents_of(node: Node) -> tuple[Node, ...]:
    return node.parents


def rewritten(root: Node, rewrite: Rewrite) -> Node:
    """Applies `rewrite` to every node, from the sources on. What it leaves alone keeps its identity."""
    return folded(root, lambda node, parents: rewrite(node.over(*parents)), parents_of)


def rewritten_from_root(
    root: Node,
    handed: Handed,
    enter: Callable[[Node, Handed], tuple[Node, Handed | None]],
    leave: Callable[[Node, Handed], Node] = lambda node, handed: node,
) -> Node:
    """Applies a rewrite that depends on what comes after a node, from the root towards the sources.

    `enter` is given a node and what the node after it has handed on. It returns a replacement, and what to hand to the
    parents of that, or None to leave them as they are. In the first case `leave` sees it once they are rewritten.
    """
    order: list[tuple[Node, Handed, bool]] = []
    waiting = [(root, handed)]
    while waiting:
        node, given = waiting.pop()
        node, passed = enter(node, given)
        order.append((node, given, passed is not None))
        waiting += [] if passed is None else [(parent, passed) for parent in node.parents]
    results: list[Node] = []
    for node, given, descended in reversed(order):
        first = len(results) - len(node.parents) * descended
        results[first:] = [leave(node.over(*results[first:]), given) if descended else node]
    return results[0]


def inputs_of_any(node: Node) -> tuple[Node, ...]:
    """Returns the parents of a node, or the pipeline that a cache is made from."""
    return (node.upstream,) if isinstance(node, Materialized) else node.parents


def history(root: Node) -> Iterator[Node]:
    """`Node.walk`, and on into what each cache is made from."""
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(inputs_of_any(node))


def sources_of(root: Node) -> list[Source]:
    return [node for node in root.walk() if isinstance(node, Source)]


def count_upstream(root: Node, test: Callable[[Node], bool]) -> int:
    """Tells a random stage from others like it, in a way that adding other operators does not disturb."""
    return sum(map(test, history(root)))


def call_of(node: Node) -> str:
    """The user's call that it stands for."""
    return (node if node.traits.written else node.parent).label()


def chain_label(root: Node) -> str:
    """The calls that made a pipeline, as the user wrote them."""

    def with_call(node: Node, inputs: list[str]) -> str:
        if not node.traits.written:
            return inputs[0]
        call = node.calls()[1] if isinstance(node, Sink) else node.label()
        return ".".join([*inputs, call]) if len(inputs) < 2 else f"[{', '.join(inputs)}].{call}"

    return folded(root, with_call, lambda node: node.calls()[:1] if isinstance(node, Sink) else inputs_of_any(node))


def why_no_random_access(root: Node) -> str | None:
    """Returns why a pipeline lacks random access, or None if it has it, or will once it is `indexed`."""
    for node in () if root.traits.seekable else root.walk():
        if not node.traits.random_access:
            return f"{node.label()} gives a stream"
        if isinstance(node, Indexable) and (reason := node.why_no_index()):
            return reason
    return None


def indexed(root: Node) -> Node:
    """The pipeline with random access, where that takes an index or a filled cache."""
    return rewritten(root, lambda node: node.indexed() if isinstance(node, Indexable | Materialized) else node)


def pinned(root: Node, *, lazily: bool = False) -> Node:
    """The pipeline over its data as they are now, or itself if nothing has changed.

    `lazily`: it is only to be read, so changes that move no row are left for the reading to find.
    """

    def current(node: Node) -> Node:
        return node.pinned() if isinstance(node, Changeable) and (node.changes_move_rows or not lazily) else node

    return rewritten(root, current)


def for_rank(root: Node, shard: Shard) -> Node:
    """The pipeline, or its plan, as another rank has it."""
    if not root.traits.shard:
        return root
    return rewritten(root, lambda node: node.for_rank(shard) if isinstance(node, Sharded) else node)


def lengths_on_ranks(root: Node, world: int) -> Array | None:
    """The length of a plan on each rank of a world of this size."""
    lengths = [for_rank(root, Shard(rank, world)).length() for rank in range(world)]
    return None if None in lengths else np.array(lengths)


def without_seeds(label: str) -> str:
    """Returns a label as it would be with the default seeds."""
    return re.sub(r", seed=-?\d+|seed=-?\d+(, )?", "", label)
