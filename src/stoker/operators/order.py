"""Operators that choose rows by their place: arithmetic with random access, and counting on a stream."""

from __future__ import annotations

import dataclasses
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from stoker import _native
from stoker.core.chunk import ENDLESS, ORDINAL, PASS_SEED, Chunk, State
from stoker.core.frozen import frozen
from stoker.core.ragged import Array
from stoker.core.sharding import Resharded, Shard, furthest, inputs_of, reshard_chain
from stoker.errors import StateError
from stoker.plan.node import Epochs, Node, Scope, StoredKey, Traits, reshard_state
from stoker.plan.role import Role
from stoker.plan.tree import lengths_on_ranks
from stoker.runtime.context import Context
from stoker.runtime.cursor import MOST_PASSED_OVER, Chain, Cursor, counting_state_at
from stoker.runtime.lifetime import Lifetime


@frozen
class Reorder(Node):
    """An operator whose every row is a row of its input, chosen by place. With random access it is only arithmetic.

    These traits have it read by position, so its input must have random access: check `why_no_random_access`, and build
    it on `indexed(input)`. One that also works on a stream gives `open`, and sets `gathers` as `Slice` does.
    """

    def own_traits(self) -> Traits:
        return Traits(picks_positions=True, random_access=True, gathers=True)

    def move(self, tags: Array) -> None:
        """Turns its own positions, in the ORDINAL column, into those of its input."""
        raise NotImplementedError

    def gather(self, tags: Array, context: Context) -> Chunk:
        node: Node = self
        while isinstance(node, Reorder):
            node.move(tags)
            node = node.parent
        return node.gather(tags, context)


@frozen
class FullShuffle(Reorder):
    seed: int
    key: int
    reshuffle: bool
    counter: Epochs = dataclasses.field(default_factory=Epochs)

    stored_key = StoredKey("shuffle", "seed key reshuffle counter")

    def signature(self, rows_pinned: bool) -> str:
        return shuffle_label(None, self.seed, self.reshuffle)

    def own_traits(self) -> Traits:
        epochs = self.counter if self.reshuffle else None
        return super().own_traits()._replace(keeps_length=True, epochs=epochs, role=Role.SHUFFLE)

    def move(self, tags: Array) -> None:
        _native.permute(tags, self.length() or 0, self.key, self.reshuffle)


def shuffle_label(buffer_size: int | None, seed: int, reshuffle: bool) -> str:
    given = [
        str(buffer_size or ""),
        f"seed={seed}" if seed else "",
        "" if reshuffle else "reshuffle_each_iteration=False",
    ]
    return f"shuffle({', '.join(filter(None, given))})"


@frozen
class Repeat(Reorder):
    count: int | None
    salt: int  # tells its passes from those of another repeat

    stored_key = StoredKey("repeat", "count salt")

    def signature(self, rows_pinned: bool) -> str | None:
        return f"repeat({'' if self.count is None else self.count})" if rows_pinned else "repeat"

    def length(self) -> int | None:
        length = self.parent.length()
        if self.count == 0 or length is None:
            return 0 if self.count == 0 else None
        return min(length * (self.count or ENDLESS), ENDLESS)

    def own_traits(self) -> Traits:
        theirs = self.parent.traits
        # After distribute each pass is dealt out by itself, so that a new world size leaves later ones as they are.
        gathers = theirs.gathers and not theirs.shard
        endless = self.count is None or (self.count > 0 and theirs.endless)
        return super().own_traits()._replace(splittable=True, gathers=gathers, endless=endless, role=Role.REPEAT)

    def _pass_seed(self, pass_seed: int, number: int) -> int:
        return _native.mix(_native.mix(pass_seed, self.salt), number) if number else pass_seed

    def reshard(self, states: Sequence[State | None], shard: Shard, pass_seed: int) -> Resharded:
        def fresh_counts(first: int) -> Array | None:
            lengths = lengths_on_ranks(self.parent, shard.world)
            passes = ENDLESS if self.count is None else self.count - first
            return None if lengths is None else np.array([min(n * passes, ENDLESS) for n in lengths.tolist()])

        def deal_pass(number: int, own: list[State | None]) -> Resharded:
            return reshard_state(self.parent, own, shard, self._pass_seed(pass_seed, number))

        return reshard_chain(states, self.count, deal_pass, fresh_counts)

    def move(self, tags: Array) -> None:
        passes, tags[:, ORDINAL] = np.divmod(tags[:, ORDINAL], self.parent.length() or 1)
        _native.mix_pass_seeds(tags, self.salt, passes)

    def open(self, scope: Scope, state: State | None) -> Cursor:
        def open_pass(number: int, saved: State | None) -> Cursor | None:
            if self.count is not None and number >= self.count:
                return None
            scope.lifetime.check()
            return dataclasses.replace(scope, pass_seed=self._pass_seed(scope.pass_seed, number)).open(
                self.parent, saved
            )

        return Chain(open_pass, state, endless=self.count is None)


@dataclasses.dataclass
class Holdout:
    """The places in a shuffle that a `take` or a `skip` keeps."""

    call: str
    places: range
    others: dict[range, Holdout]  # all that have been made of that shuffle
    epochs: set[int] = dataclasses.field(default_factory=set)  # in which it has run


@frozen
class Slice(Reorder):
    """The rows at `start`, `start + step`, ... before `stop`."""

    call: str
    start: int = 0
    stop: int | None = None
    step: int = 1
    holdout: Holdout | None = dataclasses.field(default=None, kw_only=True)

    @property
    def stored_key(self) -> StoredKey:
        return StoredKey(self.call.partition("(")[0], "call start stop step")

    def signature(self, rows_pinned: bool) -> str:
        return self.call

    def length(self) -> int | None:
        length = self.parent.length()
        if self.stop is not None and length is not None:
            length = min(length, self.stop)
        if length is None or length == ENDLESS:
            return length
        return len(range(self.start, length, self.step))

    def own_traits(self) -> Traits:
        theirs, is_open = self.parent.traits, self.stop is None
        # Jumping over batches beats making them, but an inline function must see every element.
        gathers = theirs.gathers or (is_open and theirs.seekable and not theirs.has_inline)
        return super().own_traits()._replace(gathers=gathers, endless=is_open and theirs.endless)

    def reshard(self, states: Sequence[State | None], shard: Shard, pass_seed: int) -> Resharded:
        """A slice counts within a rank, so each new rank goes on from the count of the rank that was furthest."""
        if self.step > 1:
            raise StateError(
                f"{self.label()} after distribute() picks other elements at another world size. Resume on "
                f"{len(states)} ranks, or start a fresh epoch with set_epoch() and call it before distribute()."
            )
        state, counts = reshard_state(self.parent, inputs_of(states), shard, pass_seed)
        seen = furthest(states, "seen")
        if counts is not None:
            places = range(self.start, ENDLESS if self.stop is None else self.stop, self.step)
            kept = [bisect_left(places, seen + n) - bisect_left(places, seen) for n in counts.tolist()]
            counts = np.where((counts == ENDLESS) & (self.stop is None), ENDLESS, kept)
        return Resharded({"seen": seen, "input": state}, counts)

    def move(self, tags: Array) -> None:
        if (self.start, self.step) != (0, 1):
            tags[:, ORDINAL] = tags[:, ORDINAL] * self.step + self.start

    def open(self, scope: Scope, state: State | None) -> Cursor:
        scope = scope.child()
        return Slicing(self, scope.open(self.parent, state and state["input"]), state, scope.lifetime)

    def kept(self, chunk: Chunk, counts: Array, places: Array) -> Chunk:
        return chunk.where(~counts | ((places >= self.start) & ((places - self.start) % self.step == 0)))


def is_take(node: Node) -> bool:
    """Whether it only ends its input early, so that every row before that passes in its place."""
    return type(node) is Slice and (node.start, node.step) == (0, 1)


@frozen
class Permutation(Reorder):
    """Another order of the same rows, which planning has added. For why most have no signature, see `dealing.py`."""

    def own_traits(self) -> Traits:
        return super().own_traits()._replace(keeps_length=True)

    def signature(self, rows_pinned: bool) -> str | None:
        return None


@frozen
class FromManyPlaces(Permutation):
    """Cuts the rows into equal stretches, from a random start, and takes a row from each in turn."""

    places: int
    key: int
    reshuffle: bool

    def signature(self, rows_pinned: bool) -> str:
        return f"read from {self.places} places"

    def move(self, tags: Array) -> None:
        length = self.length() or 1
        each, longer = divmod(length, self.places)
        turn, place = np.divmod(tags[:, ORDINAL], self.places)
        start = (tags[:, PASS_SEED] * self.reshuffle ^ self.key) % length
        tags[:, ORDINAL] = (start + place * each + np.minimum(place, longer) + turn) % length


class Counting(Cursor):
    """Counts the rows of a stream, and adds that count to each state, for an operator that goes by their places.

    `change(chunk, counts, places)` gives its result. `counts` is false for damage that hides an unknown number of rows.
    """

    def __init__(self, source: Cursor, state: State | None, change: Callable[[Chunk, Array, Array], Chunk]) -> None:
        self._source, self._change = source, change
        self.seen: int = state["seen"] if state else 0

    def _next(self, most: int) -> Chunk | None:
        if (chunk := self._source.read(most)) is None:
            return None
        counts = chunk.counting()
        chunk.state_at = counting_state_at("seen", self.seen, chunk.seqs()[counts], chunk.state_at)
        places = self.seen - 1 + np.cumsum(counts)
        self.seen = int(places[-1]) + 1
        return self._change(chunk, counts, places)


class Slicing(Counting):
    """The rows of `source` that a slice keeps. It stops `lifetime` after the last."""

    def __init__(self, node: Slice, source: Cursor, state: State | None, lifetime: Lifetime) -> None:
        super().__init__(source, state, node.kept)
        self._node, self._lifetime = node, lifetime

    def _next(self, most: int) -> Chunk | None:
        self._lifetime.check()
        node, seen = self._node, self.seen
        first = max(node.start, seen + (node.start - seen) % node.step)
        stop = min(first + (most - 1) * node.step + 1, ENDLESS if node.stop is None else node.stop)
        chunk = super()._next(min(stop - seen, max(most, MOST_PASSED_OVER))) if first < stop else None
        if chunk is None:
            self._lifetime.stop()
        return chunk
