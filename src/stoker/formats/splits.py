"""For any format: which splits (files, or parts of files) a rank streams, and in which order."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stoker import _native
from stoker.runtime import numbers
from stoker.runtime.chunk import DONE, ORDINAL, State, new_tags
from stoker.runtime.cursor import Chain, Cursor, Labelled, RoundRobin
from stoker.runtime.frozen import frozen
from stoker.runtime.shares import Dealt, Share, Striding, inputs_of

MOST_LANES = 16


class Route(NamedTuple):
    """The splits that one lane has yet to read, each with the state at which it starts."""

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

    def saved(self) -> State:
        begun = [[split, state] for split, state in self.starts.items() if state]
        return {"splits": numbers.encode(sorted(self.starts)), "begun": begun, "shared": self.shared}

    @staticmethod
    def of(saved: State) -> Assignment:
        starts: dict[int, State | None] = dict.fromkeys(numbers.decode(saved["splits"]).tolist())
        return Assignment(starts | dict(saved["begun"]), saved["shared"])


@frozen
class Splits:
    by_name: Sequence[int]  # an order of the splits on which all ranks agree, however each has listed them
    size_left: Callable[[int, State | None], int]  # about how many bytes of a split lie after a state
    mix_seed: tuple[int, bool] | None
    lap: int
    expect: Callable[[list[int]], None] | None = None  # hears which splits are about to be resumed in the middle

    def open(self, open_route: OpenRoute, share: Share | None, state: State | None) -> Cursor:
        if share is None:
            return self._read(Assignment(dict.fromkeys(range(len(self.by_name)))), open_route, state)
        dealt = state and state["work"]
        work = Assignment.of(dealt) if dealt else self.assign(self._everything(), share.world)[share.rank]
        inner = state and state["input"]
        read = functools.partial(self._read, work, open_route)
        # A state names only work that was dealt on resuming. That of a fresh pass can be worked out again.
        return Labelled(Striding(read, share, inner) if work.shared else read(inner), work=dealt)

    def reshare(self, states: Sequence[State | None], share: Share) -> Dealt:
        first = self.assign(self._everything(), len(states))
        left: dict[int, State | None] = {}
        for rank, (state, inner) in enumerate(zip(states, inputs_of(states), strict=True)):
            if state != DONE:
                work = Assignment.of(state["work"]) if state and state["work"] else first[rank]
                if work.shared:
                    return Dealt({"work": work.saved(), "input": Striding.reshare(inputs_of(states), share).state})
                left |= self._unfinished(work, inner)
        return Dealt({"work": self.assign(left, share.world)[share.rank].saved(), "input": None})

    def _everything(self) -> dict[int, State | None]:
        return dict.fromkeys(self.by_name)

    def assign(self, starts: dict[int, State | None], world: int) -> list[Assignment]:
        """Gives each split to the rank with the fewest bytes so far."""
        if self.expect:
            self.expect([split for split, state in starts.items() if state])
        sizes = {split: size for split in self._ordered(list(starts)) if (size := self.size_left(split, starts[split]))}
        if len(sizes) < world:
            return [Assignment({split: starts[split] for split in sizes}, shared=True)] * world
        works, loads = [Assignment({}) for _ in range(world)], [(0, rank) for rank in range(world)]
        for split, size in sizes.items():
            load, rank = loads[0]
            works[rank].starts[split] = starts[split]
            heapq.heapreplace(loads, (load + size, rank))
        return works

    def _ordered(self, splits: list[int]) -> list[int]:
        if self.mix_seed is None:
            return splits
        key, reshuffle = self.mix_seed
        tags = new_tags(len(splits), 0, 0, self.lap)
        _native.permute(tags, len(splits), _native.mix(key, -2), reshuffle)
        return [splits[place] for place in tags[:, ORDINAL].tolist()]

    def _lanes(self, work: Assignment) -> list[list[int]]:
        """For a shuffle, splits come in random order, and a row from each of several in turn."""
        order = self._ordered(
            [split for split in self.by_name if split in work.starts] if work.shared else sorted(work.starts)
        )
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
            cursors = open_route(Route(stops, len(lanes), work.shared))
            return Chain(lambda number, saved: next(cursors, None), state)

        return open_lane(0, state) if len(lanes) == 1 else RoundRobin(open_lane, len(lanes), state)

    def _unfinished(self, work: Assignment, state: State | None) -> dict[int, State | None]:
        if state is None:
            return work.starts
        lanes = self._lanes(work)
        left: dict[int, State | None] = {}
        for lane, chain in state["lanes"] if len(lanes) > 1 else [(0, state)]:
            current, *later = lanes[lane][chain["part"] :]
            left |= {current: chain["input"]} | {split: work.starts[split] for split in later}
        return left
