"""Lets the splits of a stream be mixed although `take`, `skip` or `shard` counts its rows in their order.

A first scan finds at which count each split starts. Each can then be sliced by itself, in any order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from stoker.core import numbers
from stoker.core.chunk import ENDLESS, State
from stoker.formats.splits import OpenRoute, Route
from stoker.operators.order import Slice, Slicing
from stoker.plan.node import Scope
from stoker.runtime.cursor import MOST_PASSED_OVER, Cursor, Empty
from stoker.runtime.lifetime import Lifetime

# For each split that a slice keeps a row of: how many rows come before it, or None if it keeps them all.
Counts = dict[int, int | None]


def counts_before(node: Slice, open_route: OpenRoute, splits: int, scope: Scope) -> Counts:
    """Scans the splits in order, and no further than it must."""
    cursors = open_route(Route([(split, None) for split in range(splits)], 1, strided=True))
    stop, keeps_the_rest = ENDLESS if node.stop is None else node.stop, node.stop is None and node.step == 1
    counts, seen = Counts(), 0
    for split in range(splits):
        if keeps_the_rest and seen >= node.start:
            return counts | dict.fromkeys(range(split, splits))
        if seen >= stop:
            break
        rows = Slicing(node, next(cursors), {"seen": seen}, Lifetime(scope.lifetime))
        while rows.read(MOST_PASSED_OVER):
            counts[split] = None if node.step == 1 and seen >= node.start and rows.seen < stop else seen
            if keeps_the_rest and rows.seen > node.start:
                break
        seen = rows.seen
    return counts


def saved_counts(counts: Counts) -> State:
    """Returns them for a state, so that resuming need not scan again."""
    cut = [[split, count] for split, count in counts.items() if count is not None]
    return {"splits": numbers.encode(sorted(counts)), "cut": cut}


def counts_of(saved: State) -> Counts:
    return Counts.fromkeys(numbers.decode(saved["splits"]).tolist()) | dict(saved["cut"])


def open_sliced(node: Slice, counts: Counts, open_route: OpenRoute, scope: Scope, route: Route) -> Iterator[Cursor]:
    """`open_route`, with each split cut down to the rows that the slice keeps."""
    cut = {split for split, _ in route.stops if counts.get(split) is not None}
    stops = [(split, state["input"] if state and split in cut else state) for split, state in route.stops]
    cursors = open_route(route._replace(stops=[stop for stop in stops if stop[0] in counts], strided=bool(cut)))

    def open_stop(split: int, state: State | None) -> Cursor:
        if split in cut:
            return Slicing(node, next(cursors), state or {"seen": counts[split]}, Lifetime(scope.lifetime))
        return next(cursors) if split in counts else Empty()

    return itertools.chain(itertools.starmap(open_stop, route.stops), cursors)
