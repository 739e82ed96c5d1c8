"""Views: the part of a pipeline that one rank gives to a framework that has its own way to shard data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from stoker.core.chunk import ENDLESS, ORDINAL
from stoker.core.frozen import frozen
from stoker.core.ragged import Array
from stoker.core.sharding import Shard
from stoker.loader.loader import Loader
from stoker.loader.lookups import length_of
from stoker.operators.digests import Digests
from stoker.operators.distribute import Distribute
from stoker.operators.group import Batch
from stoker.operators.order import Reorder, Repeat, Slice
from stoker.plan.capabilities import Sink
from stoker.plan.node import Node
from stoker.plan.tree import for_rank, history, pinned, rewritten
from stoker.planner.rank_agreement import refuse_other_orders, refuse_other_seeds
from stoker.runtime.resources import Settings
from stoker.system.groups import HostGroup

_ROWS_COMPARED = 32


class View(NamedTuple):
    """How to rewrite a pipeline. It is plain data, since a saved state holds it.

    | kind | the rank gives |
    | written | what the pipeline says |
    | whole | the rows of all ranks, for a framework that shards them itself |
    | steps | its `size` elements of each step of the whole, as Accelerate splits them |
    | rows | every `world`-th row of a pipeline that has no `distribute`, padded to equal steps |
    | ranked | what the pipeline's `distribute` gives to this `rank` of `world` |
    """

    kind: str = "written"
    rank: int = 0
    world: int = 1
    size: int = 1
    drop_last: bool = False

    def of(self, root: Node) -> Node:
        shard = Shard(self.rank, self.world)
        match self.kind:
            case "whole":
                return _whole(root)
            case "steps":
                return StepShard((_whole(root),), StepSplit(self.rank, self.world, self.size, self.drop_last))
            case "rows":
                return _split(root, shard)
            case "ranked":
                return for_rank(root, shard)
        return root


WRITTEN, WHOLE = View(), View("whole")


def for_replica(root: Node, rank: int, replicas: int, is_alike: Callable[[], bool]) -> View:
    """The view for one of `replicas` copies of a model, each of which may span several processes.

    A pipeline with no `distribute` is split only if it `is_alike` on all ranks.
    """
    if not root.traits.shard:
        return View("rows", rank, replicas) if replicas > 1 and is_alike() else WRITTEN
    found = any(isinstance(node, Distribute) and node.given == (None, None) for node in history(root))
    return View("ranked", rank, replicas) if found and pinned(root).traits.shard != (rank, replicas) else WRITTEN


def compare_listings(root: Node, *, seeds: bool) -> None:
    """Refuses orders of files, and maybe `seeds`, that differ between ranks which each run all to keep a part."""
    group = HostGroup.default()
    if group and group.connected and group.size > 1:
        refuse_other_orders(root, group, every=True)
        if seeds:
            refuse_other_seeds(root, group, every=True)


def is_alike_on_all_ranks(root: Node, gather: Callable[[int], Sequence[int]]) -> bool:
    """Whether all ranks have the same data. A program may give each its own by its files or arrays, by a `shard`, or
    by a function that looks at the rank. `gather` collects an int32 from every rank."""
    root = root.parent if isinstance(root, Sink) else root
    compare_listings(root, seeds=False)
    # The first run fills any cache in parallel. The second has no threads, whose timing might show in its state.
    (first, _), (second, state) = (_first_elements(root, Settings(executor=each)) for each in (None, "inline"))
    states, elements = gather(state), gather(first if first == second else -1)
    # Elements that differ from run to run, as after a random crop, say nothing of the rank.
    return len(set(states)) == 1 and (-1 in elements or len(set(elements)) == 1)


def _first_elements(root: Node, settings: Settings) -> tuple[int, int]:
    """Checksums of the first elements, and of the state after them, which tells the sources and the rows taken."""
    rows_in_each = math.prod(node.size for node in root.walk() if isinstance(node, Batch))
    with Loader(root, settings) as loader:
        elements = tuple(islice(loader, max(_ROWS_COMPARED // rows_in_each, 1)))
        return Digests().of(elements) % 2**31, loader.state_dict()["checksum"] % 2**31


def _whole(root: Node) -> Node:
    world = pinned(root).traits.own_shard.world

    def for_all_ranks(node: Node) -> Node:
        if isinstance(node, Distribute):
            return dataclasses.replace(node, even=None)
        if isinstance(node, Slice) and node.step == 1 and node.parent.traits.shard:  # It counted within each rank.
            return dataclasses.replace(node, start=node.start * world, stop=node.stop and node.stop * world)
        return node

    return rewritten(for_rank(root, Shard(0, 1)), for_all_ranks) if root.traits.shard else root


def splits_evenly(root: Node, world: int) -> bool:
    """Whether the view of kind "rows" is known to need no padding."""
    length = length_of(_path_to_rows(root)[-1])
    return length is not None and length % world == 0


def _path_to_rows(root: Node) -> list[Node]:
    """The nodes from the root to the input of the last batch. A split there gives all ranks equal batch sizes."""
    path = [root]
    while isinstance(node := path[-1], Sink) or node.traits.row_by_row or isinstance(node, Repeat):
        path.append(node.parent)
    return [*path, node.parent] if isinstance(node, Batch) else path[: 1 + isinstance(root, Sink)]


def _split(root: Node, shard: Shard) -> Node:
    path = _path_to_rows(root)
    split: Node = Distribute((path.pop(),), shard, shard, "pad", by_row=True)
    for node in reversed(path):
        split = node.over(split)
    return split


class StepSplit(NamedTuple):
    """How Accelerate splits each step: a run of `size` elements for each of `world` ranks, in the order of the ranks.

    A last step that is not full is cut into equal runs, and the first elements of the epoch fill it up.
    """

    rank: int
    world: int
    size: int
    drop_last: bool

    @property
    def step(self) -> int:
        return self.world * self.size

    def last_run(self, count: int) -> int:
        """The elements for each rank in a last step that is not full, or 0 if `count` elements leave none."""
        return 0 if self.drop_last else -(-(count % self.step) // self.world)

    def length(self, count: int) -> int:
        """How many of `count` elements each rank gets."""
        return count // self.step * self.size + self.last_run(count)

    def own(self, elements: Iterator[Any], prepared: Any = None) -> Iterator[Any]:
        """This rank's elements of a stream. A `prepared` loader is told how many of the last step are real."""
        first: list[Any] = []
        while step := list(islice(elements, self.step)):
            first, run = first or step[: self.world], self.size
            if len(step) < self.step:
                run = self.last_run(len(step))
                if prepared is not None and run:
                    prepared.remainder = len(step)
                step += islice(cycle(first), self.world)
            yield from step[self.rank * run : (self.rank + 1) * run]


@frozen
class StepShard(Reorder):
    """Picks by position the elements that `StepSplit.own` picks from a stream."""

    split: StepSplit

    def signature(self, rows_pinned: bool) -> str:
        return f"steps of {self.split.size} elements on each of {self.split.world} ranks"

    def length(self) -> int | None:
        count = self.parent.length()
        return count if count is None or count == ENDLESS else self.split.length(count)

    def move(self, tags: Array) -> None:
        count, split = self.parent.length() or 1, self.split
        steps, within = np.divmod(tags[:, ORDINAL], split.size)
        runs = np.where(steps < count // split.step, split.size, split.last_run(count))
        tags[:, ORDINAL] = (steps * split.step + split.rank * runs + within) % count
