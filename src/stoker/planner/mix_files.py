"""Lets `shuffle(n)` mix files through the operators before it, without changing which elements there are.

A stream is given the shuffle's seed, and mixes its own files. Rows with random access are read from several places.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from stoker.core.chunk import ENDLESS
from stoker.formats.file_source import OverFiles
from stoker.formats.file_stream import FileStream
from stoker.formats.splits import MOST_LANES, MixSeed
from stoker.formats.streams import SplitStream
from stoker.operators.arguments import seed_key
from stoker.operators.bucket import Bucket
from stoker.operators.buffered_shuffle import BufferedShuffle
from stoker.operators.combine import Merge
from stoker.operators.dealing import Dealing
from stoker.operators.distribute import Stride
from stoker.operators.expand import Expand
from stoker.operators.group import Batch
from stoker.operators.ignore import IgnoreErrors
from stoker.operators.in_memory import ListFiles
from stoker.operators.inner import Unbatch
from stoker.operators.order import FromManyPlaces, FullShuffle, Repeat, Slice
from stoker.operators.pack import Pack
from stoker.operators.sample import Sample
from stoker.operators.split import Part
from stoker.plan.capabilities import FileList
from stoker.plan.node import Node
from stoker.plan.stage import Apply
from stoker.plan.tree import rewritten, rewritten_from_root

_BLIND_TO_ORDER = Apply | Dealing | Expand | IgnoreErrors | Merge | Repeat
_COMMON_KEY = seed_key(0, 0)
_MOST_COUNTED_BYTES = 1_000_000_000  # The first element waits until they have been scanned.


class _WantedMixing(NamedTuple):
    """What a shuffle further on asks for."""

    seed: MixSeed | None = None
    regroups: bool = False  # batches and positions may be rearranged too, and not only the files of a stream
    ungrouped: int = 0  # how many levels of batches are taken apart again, so that their members do not matter


_NOTHING = _WantedMixing()


def mix_files(root: Node) -> Node:
    return rewritten_from_root(root, _NOTHING, _enter)


def mixing_less(root: Node) -> Node:
    """The pipeline as release 0.1.0 ran it, to finish an epoch from one of its states."""

    def older(node: Node) -> Node:
        return dataclasses.replace(node, mixes_less=True) if isinstance(node, BufferedShuffle) else node

    return rewritten(root, older)


def _enter(node: Node, mixing: _WantedMixing) -> tuple[Node, _WantedMixing]:
    if isinstance(node, BufferedShuffle):
        own = MixSeed(node.key, node.reshuffle, node.key if node.mixes_less else _COMMON_KEY)
        return node, _WantedMixing(own, not node.mixes_less) if node.size > 1 else _NOTHING
    seed, regroups, ungrouped = mixing
    if seed is None:
        return node, mixing
    if isinstance(node, SplitStream):
        return dataclasses.replace(node, mix_seed=seed), _NOTHING
    if isinstance(node, Apply):
        # A split of groups goes by their ids, which another order of the rows would change.
        return node, _WantedMixing(
            seed, regroups and node.traits.splittable, ungrouped + isinstance(node.step, Unbatch)
        )
    if isinstance(node, _BLIND_TO_ORDER):
        return node, mixing
    if not regroups:
        return node, _NOTHING
    if isinstance(node, Pack | Bucket) or (type(node) is Batch and ungrouped):
        return node, _WantedMixing(seed, True, max(ungrouped - 1, 0))
    if _is_in_file_order(node):
        return FromManyPlaces((node,), MOST_LANES, seed.key, seed.reshuffle), _NOTHING
    if isinstance(node, Stride):  # Every rank must read the same stream.
        return node.over(_sliced_and_mixed(node.parent, seed._replace(key=seed.common_key))), _NOTHING
    return _sliced_and_mixed(node, seed), _NOTHING


def _sliced_and_mixed(root: Node, seed: MixSeed) -> Node:
    """Has a stream of files slice its own rows, where only slices lie between it and `root`. Or else returns `root`."""
    source, slices = root, list[Slice]()
    while type(source) is Slice:
        slices.insert(0, source)
        source = source.parent
    if not slices or not isinstance(source, FileStream) or source.traits.seekable or source.own:
        return root
    places = range(ENDLESS)
    for each in slices:
        places = places[each.start : each.stop : each.step]
    # The rows that `skip` has to count would be passed over anyway.
    only_skips = places.stop == ENDLESS and places.step == 1
    is_cheap = only_skips or sum(version.size for version in source.files.versions) <= _MOST_COUNTED_BYTES
    if not is_cheap or len(source.splits().by_name) < 2:
        return root
    return dataclasses.replace(source, mix_seed=seed, places=places)


def _is_in_file_order(node: Node) -> bool:
    """Whether it has random access to the rows of several files, which nothing has shuffled."""
    nodes = list(node.walk())
    if not node.traits.seekable or node.traits.endless or node.traits.has_inline:
        return False
    if any(isinstance(one, FullShuffle | Sample | Part | FromManyPlaces) for one in nodes):
        return False
    return any(_files_of(one) > 1 for one in nodes)


def _files_of(node: Node) -> int:
    if isinstance(node, OverFiles):
        return len(node.files.paths)
    return len(node.listed()) if isinstance(node, FileList) and not isinstance(node, ListFiles) else 0
