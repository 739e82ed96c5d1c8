"""Lets ranks that have listed the same files in different orders share out their rows, each once.

Ranks agree without a word where a row belongs to a rank by its place among the sorted files. That is sound unless an
operator gives meaning to the order, as `take` does. `rank_agreement.py` compares such lists.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from stoker.core.chunk import ORDINAL
from stoker.core.frozen import frozen
from stoker.core.ragged import Array, offsets_of
from stoker.core.sharding import Shard
from stoker.formats.file_source import FileSource
from stoker.formats.file_stream import FileStream
from stoker.operators.combine import Enumerate, Zip
from stoker.operators.dealing import Dealing
from stoker.operators.dropping import RotatedGenerator
from stoker.operators.generator import FromGenerator
from stoker.operators.order import FullShuffle, Permutation
from stoker.plan.capabilities import FileList, Materialized, Sharded
from stoker.plan.node import Node
from stoker.plan.tree import rewritten, rewritten_from_root


def leading_files(node: Node) -> FileList | None:
    """Returns the source whose row `i` is, or is part of, row `i` of `node`."""
    while True:
        if node.traits.row_by_row or (isinstance(node, Zip | Enumerate) and node.traits.seekable):
            node = node.parent
        elif isinstance(node, Materialized) and node.upstream.traits.seekable:
            node = node.upstream
        else:
            return node if isinstance(node, FileList) else None


def ignores_order(node: Node) -> bool:
    """Whether a node gives the same samples for any order of its input."""
    return node.traits.splittable or isinstance(node, FullShuffle)


class _Runs(NamedTuple):
    """A permutation that keeps runs of positions together."""

    edges: Array  # where each run starts in the result, and then where the last ends
    starts: Array  # where each comes from

    def apply(self, tags: Array) -> None:
        runs = np.searchsorted(self.edges, tags[:, ORDINAL], "right") - 1
        tags[:, ORDINAL] += self.starts[runs] - self.edges[runs]


class _Sorting:
    """How the rows of `node` move when its files are sorted. It counts them on first use, which may take an index."""

    def __init__(self, node: Node, files: FileList, order: Array) -> None:
        self._node, self._files, self._order = node, files, order
        self._backwards: dict[Shard, _Runs] = {}

    @staticmethod
    def of(node: Node, files: FileList, shuffled: bool) -> _Sorting | None:
        """Returns None if the files are sorted already. `shuffled`: keep the order that a full shuffle gave them."""
        if shuffled and isinstance(files, FileSource):
            order = np.array(files.name_order, np.int64)
        else:
            order = np.array(sorted(range(len(paths := files.listed())), key=paths.__getitem__), np.int64)
        return _Sorting(node, files, order) if (np.diff(order) < 0).any() else None

    @functools.cached_property
    def forwards(self) -> _Runs:
        edges = np.minimum(offsets_of(self._files.rows_of_files()), self._node.length() or 0)  # A zip may end sooner.
        return _Runs(offsets_of(np.diff(edges)[self._order]), edges[self._order])

    def backwards(self, shard: Shard) -> _Runs:
        """Returns the permutation from one rank's share of the sorted rows back to the listed order."""
        if shard not in self._backwards:
            edges, places = -((shard.rank - self.forwards.edges) // shard.world), np.argsort(self._order)
            self._backwards[shard] = _Runs(offsets_of(np.diff(edges)[places]), edges[places])
        return self._backwards[shard]


@frozen
class _SortedFiles(Permutation, Sharded):
    sorting: _Sorting
    world: int  # One rank has nobody to agree with, and keeps the order that it was given.

    def label(self) -> str:
        return "files_by_name"

    def for_rank(self, shard: Shard) -> Node:
        return self if shard.world == self.world else dataclasses.replace(self, world=shard.world)

    def move(self, tags: Array) -> None:
        if self.world > 1:
            self.sorting.forwards.apply(tags)


@frozen
class _ListedFiles(Permutation):
    sorting: _Sorting

    def label(self) -> str:
        return "files_as_listed"

    def move(self, tags: Array) -> None:
        if (shard := self.traits.own_shard).world > 1:
            self.sorting.backwards(shard).apply(tags)


def dealt_by_name(split: Node) -> Node:
    """Rewrites `split`, which gives a rank every n-th position of its parent, to count among the sorted files.

    If it deals out the files' own rows, each rank still reads its share in the order of its list.
    """
    rows, world = split.parent, split.traits.own_shard.world
    if not (files := leading_files(rows)):
        return split.over(rewritten_from_root(rows, False, functools.partial(_sorted, world)))
    if sorting := _Sorting.of(rows, files, False):
        return _ListedFiles((split.over(_SortedFiles((rows,), sorting, world)),), sorting)
    return split


def _sorted(world: int, node: Node, shuffled: bool) -> tuple[Node, bool | None]:
    if files := leading_files(node):
        sorting = _Sorting.of(node, files, shuffled)
        return _SortedFiles((node,), sorting, world) if sorting else node, None
    return node, (shuffled or isinstance(node, FullShuffle)) if ignores_order(node) else None


def as_listed(root: Node) -> Node:
    """Returns the plan of release 0.1.0, which dealt out files as they were listed, and began at their start."""

    def undo(node: Node) -> Node:
        if isinstance(node, Permutation):
            return node.parent
        if isinstance(node, RotatedGenerator):
            return FromGenerator((), node.function, node.key)
        return node.as_listed() if isinstance(node, FileStream) else node

    return rewritten(root, undo)


def with_earlier_dealing(root: Node) -> Node:
    earlier = as_listed(root)
    return root if earlier is root else Dealing((root,), earlier)
