"""The node for a stream in splits, which every file format and a user's own stream share."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from stoker.core.chunk import State
from stoker.core.frozen import frozen
from stoker.core.sharding import Resharded, Shard
from stoker.formats.splits import MixSeed, Splits
from stoker.plan.capabilities import Sharded, Source
from stoker.plan.node import Node, Traits

_WORTH_A_WARNING = 0.1  # of an epoch, left out


@frozen
class SplitStream(Source, Sharded):
    """A source that is streamed in splits, which are mixed for a shuffle, dealt to ranks, and dealt again on resuming.

    A subclass gives `splits`, `by_split` and `reader`. A format of files subclasses `FileStream`.
    """

    # Planning sets these.
    mix_seed: MixSeed | None = dataclasses.field(default=None, kw_only=True)
    own: Shard | None = dataclasses.field(default=None, kw_only=True)  # it streams only this rank's splits
    # A rank starts at another place in each epoch.
    rotates: bool = dataclasses.field(default=False, kw_only=True)

    # For messages.
    row_name: ClassVar[str] = "row"
    split_name: ClassVar[str] = "files"
    more_splits: ClassVar[str] = "Write more files."

    def splits(self) -> Splits:
        """Returns the order and the sizes of the splits."""
        raise NotImplementedError

    def reader(self, batch_size: int) -> Node:
        """Returns the part of a plan that reads the stream, if possible in chunks that are whole batches."""
        raise NotImplementedError

    def splits_in(self, pass_seed: int) -> Splits:
        return dataclasses.replace(self.splits(), mix_seed=self.mix_seed, pass_seed=pass_seed, rotates=self.rotates)

    def how_read(self) -> str:
        """Says for `explain` which splits are read, and whether they are mixed."""
        own = f" for rank {self.own.rank} of {self.own.world}" if self.own else ""
        return f"{own}, mixing the {self.split_name}" if self.mix_seed else own

    def own_traits(self) -> Traits:
        return Traits(shard=self.own)

    def reshard(self, states: Sequence[State | None], shard: Shard, pass_seed: int) -> Resharded:
        return self.splits_in(pass_seed).reshard(states, shard)

    def by_split(self, shard: Shard) -> Node:
        """Returns the source as one that reads only this rank's splits."""
        raise NotImplementedError

    def for_rank(self, shard: Shard) -> Node:
        return dataclasses.replace(self, own=shard) if self.own else self


def mixing_terms(stream: SplitStream) -> list[str]:
    """Returns what a stream's `signature` says of how its splits are mixed. Release 0.1.0 dealt by any seed."""
    seed = stream.mix_seed
    return ["mixed"] + ["dealt alike for any seed"] * bool(stream.own and seed.key != seed.common_key) if seed else []


def badly_dealt(stream: SplitStream, even: str | None) -> str | None:
    """Returns why the splits of a distributed stream do not suit the number of ranks, or None if they do."""
    if stream.own is None:
        return None
    splits, world = stream.splits(), stream.own.world
    works = splits.assign(world)
    count = len(works[0].starts) if works[0].shared else sum(len(work.starts) for work in works)
    if works[0].shared:
        return (
            f"There are fewer {stream.split_name} ({count}) than ranks ({world}), so every rank goes through "
            f"them all and keeps a stride of the {stream.row_name}s. {stream.more_splits}"
        )
    if even != "drop":
        return None
    loads = list(map(splits.size_of, works))
    if (lost := 1 - world * min(loads) / sum(loads)) < _WORTH_A_WARNING:
        return None
    return (
        f"The {count} {stream.split_name} do not divide evenly among {world} ranks, so even='drop' will "
        f"leave out about {lost:.0%} of each epoch, to judge by their sizes. "
        f"{stream.more_splits} Or use even='pad'."
    )
