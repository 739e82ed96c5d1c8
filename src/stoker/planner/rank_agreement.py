"""Refuses lists and seeds that differ between ranks, where that would repeat some rows and lose others."""

from __future__ import annotations

import os
import traceback
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stoker.errors import PipelineError
from stoker.operators.buffered_shuffle import BufferedShuffle
from stoker.operators.in_memory import FromSequence
from stoker.operators.mix import Mix
from stoker.operators.order import FullShuffle
from stoker.operators.sample import Sample
from stoker.operators.split import is_part
from stoker.plan.capabilities import FileList
from stoker.plan.node import Node
from stoker.plan.tree import history, inputs_of_any, sources_of
from stoker.planner.sort_files import ignores_order, leading_files
from stoker.system.groups import HostGroup

_NAME_LENGTH = 256  # The end of a longer text tells it from others well enough.


class Listing(NamedTuple):
    """Checksums of a list whose order decides which rows a rank gets."""

    label: str
    items: str  # the same for any order
    order: str


_listings: weakref.WeakKeyDictionary[Node, dict[bool, list[Listing]]] = weakref.WeakKeyDictionary()


def _listings_that_matter(root: Node, every: bool) -> Iterator[Listing]:
    """Yields the lists before `distribute` that sorting does not settle, or `every` one."""
    waiting = [(root, every)]
    while waiting:
        node, every = waiting.pop()
        if not every and leading_files(node):
            continue
        waiting += [(parent, every or not ignores_order(node)) for parent in reversed(inputs_of_any(node))]
        own = _names_in(node.items) if isinstance(node, FromSequence) else None
        if names := node.listed() if isinstance(node, FileList) else own:
            sums = np.array([zlib.crc32(ascii(_name_of(name))[-_NAME_LENGTH:].encode()) for name in names], np.int64)
            yield Listing(node.label(), f"{len(sums)} {sums.sum()}", str(zlib.crc32(sums.tobytes())))


def _name_of(item: Any) -> str | int | None:
    """Returns what tells an element from others. One such as `(path, label)` goes by its first text."""
    if isinstance(item, str | os.PathLike):
        return os.fsdecode(item)
    if type(item) in (tuple, list, dict):
        parts = item.values() if isinstance(item, dict) else item
        return next((os.fsdecode(part) for part in parts if isinstance(part, str | os.PathLike)), None)
    return item if type(item) is int else None


def _names_in(items: Any) -> list[Any] | None:
    """Returns `items` if they are names or numbers, or the name of each element that a map-style dataset keeps."""
    own = [(items, str | int)] + [(value, str) for value in getattr(items, "__dict__", {}).values()]
    for names, kind in own:
        is_list = type(names) in (list, tuple) or (type(names) is np.ndarray and names.ndim == 1)
        if is_list and len(names) == len(items) > 1 and isinstance(_name_of(names[0]), kind):
            return list(names)
    return None


def refuse_other_orders(root: Node, group: HostGroup, *, every: bool) -> None:
    """Raises if two ranks have a list in different orders, where that would repeat or lose rows."""
    known = _listings.setdefault(root, {})
    if every not in known:
        known[every] = list(_listings_that_matter(root, every))
    for listing in known[every]:
        if (other := _rank_that_differs(group, f"listing/{listing.items}", listing.order)) is not None:
            raise PipelineError(
                f"Ranks {other} and {group.rank} have the items of {listing.label} in different orders, so "
                "distribute() would give some twice and others never. Sort the list, as in sorted(os.listdir(folder))."
            )


def refuse_other_seeds(root: Node, group: HostGroup, *, every: bool) -> None:
    """Raises if two ranks have different seeds for what comes before the split, or for `every` operator."""
    found = (node for node in history(root) if every or not node.traits.shard or is_part(node))
    if seeded := [node.signature(True) for node in found if _draws_rows(node)]:
        subject = _checksum(every, len(seeded), *(node.label() for node in sources_of(root)))
        if (other := _rank_that_differs(group, f"seeds/{subject}", _checksum(*seeded))) is not None:
            raise PipelineError(
                f"Ranks {other} and {group.rank} draw differently from the same data before those are shared out, so "
                f"some rows would come twice and others never. Give all the same seed. Rank {group.rank} has "
                f"{', '.join(map(str, reversed(seeded)))}."
            )


def _draws_rows(node: Node) -> bool:
    """Whether its seed decides which row has which place. Draws with replacement are as good from any seed."""
    is_drawn_once = isinstance(node, Sample) and not node.urn.replacement
    return isinstance(node, FullShuffle | BufferedShuffle | Mix) or is_part(node) or is_drawn_once


def _checksum(*values: Any) -> str:
    return str(zlib.crc32(ascii(values).encode()))


def _rank_that_differs(group: HostGroup, topic: str, value: str) -> int | None:
    """Returns a rank that has given another value on this topic from the same place in the program, if one has yet.

    The first rank to come leaves its value in the store, and later ones compare, so no rank waits for another.
    A loop may go through several values, so each rank's n-th is compared with the others' n-th. What one rank alone
    does, such as a preview, has another call stack, and so moves no count.
    """
    place = _checksum(*((frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)))
    if (topic, place, value) in group.agreed:
        return None
    store, own = group.store(f"{topic}/{place}"), f"{group.rank} has {value}"
    try:
        if not store.check([own]):
            store.set(own, str(store.add(f"values of {group.rank}", 1)))
        other, first = store.compare_set(f"value {int(store.get(own))}", "", f"{group.rank} {value}").decode().split()
    except RuntimeError:  # The rank that kept the store has finished.
        return None
    if first != value:
        return int(other)
    group.agreed.add((topic, place, value))
    return None
