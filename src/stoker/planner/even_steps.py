"""Gives every rank the same number of steps: from counts where they are known, and else through a vote."""

from __future__ import annotations

import dataclasses
import functools
import zlib

from stoker.core.chunk import ENDLESS
from stoker.core.sharding import Shard
from stoker.errors import PipelineError
from stoker.formats.streams import SplitStream
from stoker.operators.agree import Agree
from stoker.operators.combine import Enumerate
from stoker.operators.dealing import Dealing
from stoker.operators.distribute import Distribute
from stoker.operators.dropping import Rotated, RotatedGenerator
from stoker.operators.even import Even, steps_for
from stoker.operators.expand import Expand
from stoker.operators.generator import FromGenerator
from stoker.operators.group import Batch
from stoker.operators.ignore import IgnoreErrors
from stoker.operators.order import FullShuffle, Repeat, Slice
from stoker.plan.capabilities import Materialized
from stoker.plan.node import Node
from stoker.plan.stage import Apply
from stoker.plan.tree import folded, for_rank, history, lengths_on_ranks, parents_of, rewritten_from_root, without_seeds
from stoker.planner.sort_files import as_listed, with_earlier_dealing
from stoker.system.groups import HostGroup


def has_mask(root: Node) -> bool:
    return any(isinstance(node, Batch) and node.collate.mask for node in history(root))


def group_of(root: Node) -> HostGroup | None:
    """The group of any `distribute` that planning has not replaced, as it does not replace one before a cache."""
    return next((node.group for node in history(root) if isinstance(node, Distribute) and node.group), None)


def evened(root: Node, even: str, countable: bool, group: HostGroup | None, before_batch: bool = True) -> Node:
    """Evens the rows just before the last batch, so that the ranks' batches have equal sizes too."""
    counted = countable and root.length() is not None
    path = _path_to_last_batch(root, counted) if before_batch else []
    rows = path[-1].parent if path else root
    if rows.traits.endless or root.traits.endless:
        _refuse_empty_shards(root, even)
        return with_earlier_dealing(root)
    if even == "pad" and has_mask(rows):
        raise PipelineError(
            'even="pad" can mark padding only in the last batch(), with nothing but maps, filters or take() '
            "after it. Move batch(mask=True) to the end, after distribute()."
        )
    if counted or even == "pad":
        lengths = lengths_on_ranks(rows, rows.traits.own_shard.world) if counted else None
        steps = None if lengths is None else steps_for(even, lengths)
        rows = Even((rows,), even, steps, _rows_to_spread(rows, steps) if steps else 0)
    for node in reversed(path):
        rows = node.over(rows)
    rows = with_earlier_dealing(_rotated(rows) if even == "drop" and not counted else rows)
    return rows if counted else _agreeing(rows, even, group)


def _path_to_last_batch(root: Node, counted: bool) -> list[Node]:
    """Returns the nodes from the root to its last batch, or none if one of them depends on that batch's members."""
    path = [root]
    while isinstance(node := path[-1], Apply | IgnoreErrors | Slice | Repeat) and node.parent.traits.shard:
        if isinstance(node, Repeat) and not counted:
            break  # Padding that goes on until a vote would never let a pass end.
        path.append(node.parent)
    return path if isinstance(node, Batch) and node.traits.splittable and node.parent.traits.shard else []


def _refuse_empty_shards(root: Node, even: str) -> None:
    """Raises if a rank has nothing to repeat, since it would end at once and leave the others waiting for it."""
    for node in root.walk():
        if (shard := node.traits.shard) and node.traits.picks_positions and not node.parent.traits.shard:
            length = node.parent.length()
            if length and length < shard.world:
                raise PipelineError(
                    f"even={even!r} cannot give {shard.world} ranks equal steps: only {length} elements are "
                    "shared out before repeat(), so some ranks get none. Call repeat() straight after the source."
                )


def _agreeing(rows: Node, even: str, group: HostGroup | None) -> Agree:
    written = as_listed(rows.parent if isinstance(rows, Dealing) else rows)
    nodes = list(for_rank(written, Shard(0, rows.traits.own_shard.world)).walk())
    # The path of a cache may differ between ranks, and so may a seed after `distribute`.
    named = (node for node in nodes if not (node.traits.row_by_row or isinstance(node, Materialized)))
    calls = [without_seeds(node.label()) if node.traits.shard else node.label() for node in named]
    # A generator may count its calls, and a cache after `distribute` would be filled for the other ranks.
    disturbs = (
        isinstance(node, FromGenerator) or (isinstance(node, Materialized) and node.traits.shard) for node in nodes
    )
    return Agree((rows,), even, group, zlib.crc32(ascii([even, *calls]).encode()), previews=not any(disturbs))


def _is_reshuffled(root: Node) -> bool:
    """Whether a full shuffle already makes the pipeline end on other rows in each epoch."""

    def combine(node: Node, parents: list[bool]) -> bool:
        return (isinstance(node, FullShuffle) and node.reshuffle) or (bool(parents) and all(parents))

    return folded(root, combine, parents_of)


def _rows_to_spread(rows: Node, steps: int) -> int:
    """How many of this rank's rows are to be dropped on the way, and not at the end."""
    numbered = any(isinstance(node, Enumerate) and node.traits.shard for node in rows.walk())  # It leaves no gaps.
    surplus = (rows.length() or 0) - steps
    return surplus if 0 < surplus * steps < ENDLESS and not numbered and not _is_reshuffled(rows) else 0


def _rotated(root: Node, inner: bool = False) -> Node:
    """Rotates each shard, unless an operator after it picks rows by their place, as `take` and `zip` do.

    `inner`: it is a dataset that `interleave` has opened, and so all of it lies in one shard.
    """

    def enter(node: Node, _: bool) -> tuple[Node, bool | None]:
        shard = node.traits.shard
        if not (shard or inner) or isinstance(node, Repeat):
            return node, None
        if isinstance(node, Expand):
            node = dataclasses.replace(node, rotate=functools.partial(_rotated, inner=True))
        if node.traits.splittable or isinstance(node, Enumerate):
            return node, True
        if shard and node.parents and type(source := node.parent) is FromGenerator:
            return node.over(RotatedGenerator((), source.function, source.key, strided=shard)), None
        if node.traits.gathers:
            return node if _is_reshuffled(node) else Rotated((node,)), None
        return dataclasses.replace(node, rotates=True) if isinstance(node, SplitStream) else node, None

    return rewritten_from_root(root, True, enter)
