"""The nodes of a user's stream: as it is written, and as it is planned."""

from __future__ import annotations

import dataclasses
import functools
import re
import zlib
from collections.abc import Iterable
from typing import Any

from stoker.core.chunk import State
from stoker.core.frozen import frozen
from stoker.core.sharding import Shard
from stoker.executors import POOLS
from stoker.formats.splits import Splits
from stoker.formats.streams import SplitStream, mixing_terms
from stoker.formats.user_stream.ahead import RouteAhead
from stoker.formats.user_stream.reading import ReadSplit
from stoker.operators.bulk_reads import BrokenSource, noted
from stoker.plan.capabilities import Changeable
from stoker.plan.node import Node, Scope, StoredKey, Traits
from stoker.plan.role import Role
from stoker.plan.stage import Stage
from stoker.plan.step import Overrides
from stoker.runtime.cursor import Cursor
from stoker.runtime.usercode.turnstile import Turnstile

_GUESSED_ROWS = 1 << 18  # Nothing says how long a split is, so all count the same.
_ADDRESS = re.compile(r" at 0x[0-9a-f]+>")


@frozen
class UserStream(SplitStream, Changeable):
    source: Any
    turnstile: Turnstile
    names: dict[str, Any]  # of its splits, in order, by their text

    split_name = "splits"
    more_splits = "Have splits() name more."
    stored_key = StoredKey("from_source", "source names mix_seed own")

    @staticmethod
    def of(source: Any) -> UserStream:
        return UserStream((), source, Turnstile(source), names_of(source))

    def label(self) -> str:
        return f"from_source({type(self.source).__name__})"

    def signature(self, rows_pinned: bool) -> str | None:
        terms = mixing_terms(self) + ["distributed"] * bool(self.own)
        names = f"names {zlib.crc32(chr(0).join(self.names).encode()):08x}"
        return f"from_source({', '.join([f'{len(self.names)} splits', names, *terms])})"

    def describe(self, split: int, ordinal: int) -> str:
        return f"element {ordinal} of split {self.in_order[split]!r} of {self.label()}"

    def own_traits(self) -> Traits:
        return Traits(shard=self.own, shown=False)

    def pinned(self) -> Node:
        names = names_of(self.source)
        return self if list(names) == list(self.names) else dataclasses.replace(self, names=names)

    @functools.cached_property
    def in_order(self) -> list[Any]:
        return list(self.names.values())

    def splits(self) -> Splits:
        return Splits(sorted(range(len(self.names)), key=list(self.names).__getitem__), _guessed_rows)

    def by_split(self, shard: Shard) -> Node:
        return dataclasses.replace(self, own=shard)

    def reader(self, batch_size: int) -> Node:
        return UserScan((Stage((self,), (ReadSplit(type(self.source).__name__, self.turnstile),)),))


def _guessed_rows(split: int, state: State | None) -> int:
    return _GUESSED_ROWS // 2 if state and state["row"] else _GUESSED_ROWS


def names_of(source: Any) -> dict[str, Any]:
    """Returns what `source.splits()` gives, by the text that stands for each name in a state and on other ranks."""
    method, names = f"{type(source).__name__}.splits", dict[str, Any]()
    with noted(method):
        given = source.splits()
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else None
    if listed is None:
        raise BrokenSource(f"{method} returned a {type(given).__name__}. It must return a list of names.")
    for name in sorted(listed, key=ascii) if isinstance(given, set | frozenset) else listed:
        if (text := ascii(name)) in names:
            raise BrokenSource(f"{method} names {name!r} twice, so its rows would come twice. Name each split once.")
        if _ADDRESS.search(text):
            raise BrokenSource(
                f"{method} names a split {text}, which another process cannot know it by. Use strings, paths, numbers "
                "or tuples of them."
            )
        names[text] = name
    return names


@frozen
class UserScan(Node):
    """Puts the rows of the splits in order. It never opens its parent, but runs that stage's task for each split."""

    @property
    def _source(self) -> UserStream:
        source = self.parent.parent
        assert isinstance(source, UserStream)
        return source

    @functools.cached_property
    def _stages(self) -> dict[tuple[str, int], Stage]:
        return {}

    def label(self) -> str:
        return f"{self._source.label()}: take rows{self._source.how_read()}"

    def signature(self, rows_pinned: bool) -> str | None:
        return None

    def own_traits(self) -> Traits:
        return Traits(role=Role.OTHER)

    def open(self, scope: Scope, state: State | None) -> Cursor:
        source, stage_of = self._source, functools.partial(self._stage_for, scope)
        open_route = functools.partial(RouteAhead, source.in_order, stage_of, scope=scope)
        return source.splits_in(scope.pass_seed).open(open_route, source.own, state)

    def _stage_for(self, scope: Scope, thread: int) -> Stage:
        """Returns a reader thread's stage, which keeps to one process: tasks must stay with their generators."""
        stage, executor = self.parent, scope.resources.settings.executor
        assert isinstance(stage, Stage)
        if executor is None:
            key, copy = ("threads", 0), dataclasses.replace(stage, overrides=Overrides("threads"))
        elif executor in POOLS:
            step = stage.steps[0]
            assert isinstance(step, ReadSplit)
            steps = (dataclasses.replace(step, worker=thread),)
            key, copy = (executor, thread), dataclasses.replace(stage, steps=steps, overrides=Overrides(executor, 1))
        else:
            return stage
        copy, statistics = self._stages.setdefault(key, copy), scope.resources.statistics
        statistics.meters[copy.steps[0]] = statistics.meter(stage.steps[0])
        return copy
