"""The order in which a stream visits its splits (files, or parts of files), for any format."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stoker import _native
from stoker.runtime.chunk import ORDINAL, State, new_tags
from stoker.runtime.cursor import Chain, Cursor, RoundRobin

_MOST_LANES = 16

OpenSplit = Callable[[int, State | None], Cursor]


def read_splits(
    count: int, open_split: OpenSplit, mix_seed: tuple[int, bool] | None, lap: int, state: State | None
) -> Cursor:
    """One split after another, or, for a shuffle, in random order and a row from each of several in turn."""
    if mix_seed is None or count == 1:
        return _in_order(range(count), open_split, state)
    key, reshuffle = mix_seed
    tags = new_tags(count, 0, 0, lap)
    _native.permute(tags, count, _native.mix(key, -2), reshuffle)
    order = tags[:, ORDINAL].tolist()
    # As many lanes as get nearly equal shares, so that the epoch does not end on one file alone.
    splits_per_lane = -(-count // _MOST_LANES)
    lanes = -(-count // splits_per_lane)
    return RoundRobin(lambda lane, saved: _in_order(order[lane::lanes], open_split, saved), lanes, state)


def _in_order(splits: Sequence[int], open_split: OpenSplit, state: State | None) -> Cursor:
    return Chain(lambda number, saved: open_split(splits[number], saved) if number < len(splits) else None, state)
