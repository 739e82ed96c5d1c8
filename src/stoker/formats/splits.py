"""Which splits of a stream (files, parts of files, or a source's own parts) a rank reads, and in which order."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stoker import _native
from stoker.core import numbers
from stoker.core.chunk import DONE, ORDINAL, State, new_tags
from stoker.core.frozen import frozen
from stoker.core.ragged import Array
from stoker.core.sharding import Resharded, Shard, draw_for_dropping, inputs_of
from stoker.formats import rotation
from stoker.runtime.cursor import Chain, Cursor, Labelled, RoundRobin
from stoker.runtime.striding import Striding

MOST_LANES = 16
_MOST_INFLATION = 16  # of a compressed file, as a rule
_CHEAP_BYTES = 256 << 20  # to pass over in each epoch, where the sizes do not say that more will be dropped


class MixSeed(NamedTuple):
    """How a shuffle further on orders the splits of a stream."""

    key: int
    reshuffle: bool  # in each pass
    common_key: int  # takes the place of `key` for what ranks must agree on, since each may have a seed of its own


class Route(NamedTuple):
    """The splits that one lane has yet to read, each with the state at which it starts.

    A lane is a run of splits that are read one after another. A shuffle takes rows from several lanes in turn.
    """

    stops: list[tuple[int, State | None]]
    lanes: int  # that are read side by side
    strided: bool  # some rows will be passed over unread
    most_bytes: float = math.inf  # its reader will stop after about so many


# Gives a cursor for each split of a route. It opens each only when it is asked for.
OpenRoute = Callable[[Route], Iterator[Cursor]]


class Assignment(NamedTuple):
    """What one rank streams."""

    starts: dict[int, State | None]  # by split
    shared: bool = False  # every rank has the same, and takes a stride of its rows
    rotated: bool = False  # it starts at another place in each epoch, since its end may be dropped
    surplus: float = 0  # the part of its bytes by which it exceeds the least assignment of a fresh pass

    def saved(self) -> State:
        begun = [[split, state] for split, state in self.starts.items() if state]
        saved = {"splits": numbers.encode(sorted(self.starts)), "begun": begun, "shared": self.shared}
        return saved | {"rotated": True} if self.rotated else saved

    @staticmethod
    def of(saved: State) -> Assignment:
        starts: dict[int, State | None] = dict.fromkeys(numbers.decode(saved["splits"]).tolist())
        return Assignment(starts | dict(saved["begun"]), saved["shared"], saved.get("rotated", False))


@frozen
class Splits:
    """The splits of a stream. Orders them for a pass, deals them to ranks, and deals again what a state has left.

    A split has a number. A state within one holds an `offset` in bytes, or else a `row`.
    """

    by_name: Sequence[int]  # the splits, in an order on which ranks agree however each has listed them
    # About how much of a split lies after a state, in bytes or in rows. It is 0 only if no row does.
    size_after: Callable[[int, State | None], int]
    # The sizes count rows. Large splits are then dealt first, so a rank gets as many rows in every epoch.
    counted: bool = False
    exact: bool = False  # and no count is a guess, so `counts` is known
    # Whether a split's offsets count unpacked bytes, while its size does not.
    is_packed: Callable[[int], bool] | None = None
    # Hears which splits are about to be resumed in the middle, so that it can prepare them side by side.
    expect: Callable[[list[int]], None] | None = None
    # `SplitStream.splits_in` sets these for a pass.
    mix_seed: MixSeed | None = None
    pass_seed: int = 0
    rotates: bool = False

    def size_left(self, split: int, state: State | None) -> int:
        if self.rotates and state and rotation.is_rotated(state):
            return rotation.size_left(state, functools.partial(self.size_after, split))
        return self.size_after(split, state)

    def open(self, open_route: OpenRoute, shard: Shard | None, state: State | None) -> Cursor:
        if shard is None:
            everything = Assignment(dict.fromkeys(range(len(self.by_name))), rotated=self.rotates)
            return self._read(everything, open_route, state)
        dealt = state and state["work"]
        work = Assignment.of(dealt) if dealt else self.assign(shard.world)[shard.rank]
        inner = state and state["input"]
        read = functools.partial(self._read, work, open_route)
        # A state names only work that was dealt on resuming. That of a fresh pass can be worked out again.
        return Labelled(Striding(read, shard, inner) if work.shared else read(inner), work=dealt)

    def reshard(self, states: Sequence[State | None], shard: Shard) -> Resharded:
        first = self.assign(len(states))
        left: dict[int, State | None] = {}
        for rank, (state, inner) in enumerate(zip(states, inputs_of(states), strict=True)):
            if state != DONE:
                work = Assignment.of(state["work"]) if state and state["work"] else first[rank]
                if work.shared:
                    strided = Striding.reshard(inputs_of(states), shard, self.size_of(work) if self.exact else None)
                    return Resharded({"work": work.saved(), "input": strided.state}, strided.counts)
                left |= self._unfinished(work, inner)
        works = self.assign(shard.world, left)
        return Resharded({"work": works[shard.rank].saved(), "input": None}, self.counts(works) if self.exact else None)

    def size_of(self, work: Assignment) -> int:
        return sum(itertools.starmap(self.size_left, work.starts.items()))

    def counts(self, works: list[Assignment]) -> Array:
        """Returns the number of rows of each rank, for splits that are `exact`."""
        if works[0].shared:
            return Shard(0, len(works)).counts(self.size_of(works[0]))
        return np.array(list(map(self.size_of, works)))

    def assign(self, world: int, left: dict[int, State | None] | None = None) -> list[Assignment]:
        """Deals out all the splits, or those that are `left`. Each goes to the rank that has the least so far."""
        starts = dict.fromkeys(self.by_name) if left is None else left
        if self.expect:
            self.expect([split for split, state in starts.items() if state])
        order = self._ordered(list(starts), for_all_ranks=True)
        sizes = {split: size for split in order if (size := self.size_left(split, starts[split]))}
        if self.counted:
            sizes = dict(sorted(sizes.items(), key=lambda pair: -pair[1]))
        rotated = self.rotates and world > 1 and draw_for_dropping(self.pass_seed) is not None
        if len(sizes) < world:
            return [Assignment({split: starts[split] for split in sizes}, True, rotated)] * world
        works, loads = [Assignment({}, False, rotated) for _ in range(world)], [(0, rank) for rank in range(world)]
        for split, size in sizes.items():
            load, rank = loads[0]
            works[rank].starts[split] = starts[split]
            heapq.heapreplace(loads, (load + size, rank))
        for load, rank in loads:
            works[rank] = works[rank]._replace(surplus=1 - loads[0][0] / load)
        return works

    def _ordered(self, splits: list[int], *, for_all_ranks: bool) -> list[int]:
        if self.mix_seed is None:
            return splits
        key = self.mix_seed.common_key if for_all_ranks else self.mix_seed.key
        tags = new_tags(len(splits), 0, 0, self.pass_seed)
        _native.permute(tags, len(splits), _native.mix(key, -2), self.mix_seed.reshuffle)
        return [splits[place] for place in tags[:, ORDINAL].tolist()]

    def _lanes(self, work: Assignment) -> list[list[int]]:
        """Returns the splits of each lane. Only a shuffle has several lanes, and has the splits in random order."""
        splits = [split for split in self.by_name if split in work.starts] if work.shared else sorted(work.starts)
        order = self._ordered(splits, for_all_ranks=work.shared)
        if work.rotated:
            first = int((draw_for_dropping(self.pass_seed) or 0) * len(order))
            order = order[first:] + order[:first]
        if self.mix_seed is None or len(order) < 2:
            return [order]
        # As many lanes as get nearly equal shares, so that the epoch does not end on one file alone.
        splits_per_lane = -(-len(order) // MOST_LANES)
        count = -(-len(order) // splits_per_lane)
        return [order[lane::count] for lane in range(count)]

    def _read(self, work: Assignment, open_route: OpenRoute, state: State | None) -> Cursor:
        lanes = self._lanes(work)
        if self.expect and len(lanes) > 1:
            self.expect([split for split, start in self._unfinished(work, state).items() if start])

        def open_lane(lane: int, state: State | None) -> Cursor:
            stops = [(split, work.starts[split]) for split in lanes[lane][state["part"] if state else 0 :]]
            if stops and state and state["input"]:
                stops[0] = stops[0][0], state["input"]
            route = Route(stops, len(lanes), work.shared)
            cursors = self._rotating(open_route, route, work, lanes[lane]) if self.rotates else open_route(route)
            return Chain(lambda number, saved: next(cursors, None), state)

        return open_lane(0, state) if len(lanes) == 1 else RoundRobin(open_lane, len(lanes), state)

    def _rotating(self, open_route: OpenRoute, route: Route, work: Assignment, lane: list[int]) -> Iterator[Cursor]:
        """`open_route`, with the lane's last split rotated, and any that another rank had begun to rotate."""

        def rotates(split: int, state: State | None) -> bool:
            return rotation.is_rotated(state) if state else work.rotated and split == lane[-1]

        plain = open_route(route._replace(stops=[stop for stop in route.stops if not rotates(*stop)]))

        def open_stop(split: int, state: State | None) -> Cursor:
            if not rotates(split, state):
                return next(plain)
            # The cut must be able to lie further in than is dropped, and all before it is read twice.
            needed = 3 * work.surplus * sum(self.size_left(own, None) for own in lane)
            reach = min(self.size_left(split, None), max(needed, _CHEAP_BYTES / route.lanes))
            inflation = _MOST_INFLATION if self.is_packed and self.is_packed(split) else 1
            target = int((draw_for_dropping(self.pass_seed, 1) or 0) * reach * inflation)

            def open_split(saved: State | None) -> Iterator[Cursor]:
                return open_route(Route([(split, saved)], route.lanes, strided=True))

            return rotation.Rotating(open_split, target, state)

        return itertools.chain(itertools.starmap(open_stop, route.stops), plain)

    def _unfinished(self, work: Assignment, state: State | None) -> dict[int, State | None]:
        if state is None:
            return work.starts
        lanes = self._lanes(work)
        left: dict[int, State | None] = {}
        for lane, chain in state["lanes"] if len(lanes) > 1 else [(0, state)]:
            current, *later = lanes[lane][chain["part"] :]
            left |= {current: chain["input"]} | {split: work.starts[split] for split in later}
        return left
