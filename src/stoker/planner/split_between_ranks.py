"""Pushes each `distribute` as near to the sources as the operators allow, and evens out the steps at the end."""

from __future__ import annotations

import dataclasses

from stoker.core.chunk import ENDLESS
from stoker.core.sharding import Shard
from stoker.formats.streams import SplitStream, badly_dealt
from stoker.operators.dealing import Dealing, SignedDealing
from stoker.operators.distribute import ByPosition, Distribute, Stride
from stoker.operators.expand import Expand
from stoker.operators.generator import FromGenerator
from stoker.operators.split import PartOfStream
from stoker.plan.capabilities import Materialized, Sink
from stoker.plan.node import Node
from stoker.plan.tree import for_rank, rewritten_from_root, sources_of
from stoker.planner.even_steps import evened, group_of, has_mask
from stoker.planner.mix_files import mix_files, mixing_less
from stoker.planner.pick_rows_first import pick_rows_first
from stoker.planner.rank_agreement import refuse_other_orders, refuse_other_seeds
from stoker.planner.sort_files import as_listed, dealt_by_name, with_earlier_dealing
from stoker.system.groups import HostGroup


def split_between_ranks(root: Node) -> Node:
    if isinstance(root, Sink):
        return root.over(split_between_ranks(root.parent))
    split = pushed(root)
    for node in root.walk() if root.traits.shard else ():
        if (finished := _finished(node, split)) is not split:
            return finished
    return split


def pushed(root: Node) -> Node:
    """The pipeline with each `distribute` where it acts, and its steps not yet evened out."""

    def enter(node: Node, _: bool) -> tuple[Node, bool | None]:
        if isinstance(node, Distribute):
            return _push(node), None
        if isinstance(node, Dealing):  # A DataLoader's worker plans it again, with its own part put in.
            return dataclasses.replace(node, earlier=as_listed(node.parent)), None
        return node, True if node.traits.shard else None

    return rewritten_from_root(root, True, enter)


def _push(call: Distribute) -> Node:
    shard = call.found

    def enter(node: Node, _: bool) -> tuple[Node, bool | None]:
        # Padding must be made before a batch that marks it.
        if node.traits.seekable and not (call.even == "pad" and node.traits.splittable and has_mask(node)):
            return dealt_by_name(ByPosition.of(node, shard)), None
        if node.traits.splittable:
            return node, True
        if isinstance(node, SplitStream):
            return node.by_split(shard), None
        if isinstance(node, Materialized):
            return dealt_by_name(ByPosition.of(node.indexed(), shard)), None
        return Stride((node,), shard), None

    if call.by_row and not call.parent.traits.seekable:
        return Stride(call.parents, shard)
    return rewritten_from_root(call.parent, True, enter)


def _finished(node: Node, split: Node) -> Node:
    """The whole pipeline, with whatever `node` needs at its end."""
    if isinstance(node, Materialized) and (evening := node.evening()):
        return evened(split, *evening, group_of(split))
    if not isinstance(node, Distribute):
        return split
    compare_listings(node, split)
    if node.cached_by_name:
        return SignedDealing((split,))
    if not node.even:
        return with_earlier_dealing(split)
    # Where the ranks must vote, padding the rows would fill up every last batch. Those of a split by row differ in
    # their counts by one at most, so it is rare that one lacks a batch, and only then does it repeat its last.
    pads_batches = node.by_row and split.length() is None and not has_mask(split)
    return evened(split, node.even, True, node.group or group_of(split), before_batch=not pads_batches)


def for_cache(call: Distribute, root: Node) -> Distribute:
    """A `distribute` within `root`, before a cache, which holds no padding. Where this rank gets other rows than
    release 0.1.0 gave it, the cache's key and a state's signature must say so."""
    split = _push(plain := dataclasses.replace(call, even=None))
    is_other = as_listed(split) is not split or (call.found.world > 1 and _dealt(root) != _dealt(mixing_less(root)))
    return dataclasses.replace(plain, cached_by_name=is_other)


def _dealt(root: Node) -> list[str | None]:
    """The signatures of the streams that are shared out, once their files are mixed."""
    nodes = mix_files(pick_rows_first(pushed(root))).walk()
    shared = (node for node in nodes if isinstance(node, Stride | SplitStream) and node.traits.shard)
    return [part.signature(False) for node in shared for part in node.walk()]


def compare_listings(call: Distribute, root: Node) -> None:
    """Refuses lists and seeds that decide a rank's rows, if the process group shows that they differ between ranks."""
    group = call.group or HostGroup.default()
    if group and group.connected and group.size == call.found.world > 1:
        # A stream is split by the ids of its rows, which hold the place of their file in the list.
        by_id = any(isinstance(getattr(node, "step", None), PartOfStream) for node in root.walk())
        refuse_other_orders(call.parent, group, every=by_id)
        refuse_other_seeds(_push(call), group, every=False)


def reads_own_files(root: Node) -> bool:
    """Whether a `distribute` in it gives each rank whole files."""
    return any(
        reads_own_files(source.upstream) if isinstance(source, Materialized) else source.traits.shard
        for source in sources_of(pushed(root))
    )


def waste(call: Distribute) -> str | None:
    """Why ranks will read more than their own bytes, or drop much, if they will and need not."""
    for node in _push(call).walk() if call.found.world > 1 else ():
        if isinstance(node, Stride) and not isinstance(node.parent, FromGenerator):
            return (
                f"The split cannot be pushed past {node.parent.label()}, so every rank runs all that is "
                "before it and keeps a stride of the result. Call distribute() earlier."
            )
        if isinstance(node, Expand) and (shard := node.traits.shard) and (count := _count(node.parent)) < shard.world:
            return (
                f"{node.stage} is given fewer elements ({count}) than there are ranks, so some ranks get nothing. "
                "Give all the files to the reader itself, which can share a file between ranks."
            )
        if isinstance(node, SplitStream) and (reason := badly_dealt(node, call.even)):
            return reason
    return None


def _count(node: Node) -> int:
    """The rows of all ranks together, or ENDLESS where that is unknown or would take an index."""
    if any(source.reads_data for source in sources_of(node)):
        return ENDLESS
    length = for_rank(node, Shard(0, 1)).length()
    return ENDLESS if length is None else length
