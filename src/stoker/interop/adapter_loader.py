"""The loader behind an adapter, which is steered for a framework that peeks, reads ahead or stops by counting."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stoker.errors import PipelineError, StateError
from stoker.interop.shared_epoch import SharedEpoch
from stoker.interop.views import WRITTEN, View
from stoker.loader.epochs import EpochCount
from stoker.loader.iterator import Pass, Progress
from stoker.loader.loader import Loader
from stoker.loader.lookups import Lookups
from stoker.loader.scopes import pass_seed_of
from stoker.loader.state import WHOLE, EpochPosition
from stoker.plan.node import Node, reshard_state
from stoker.plan.tree import pinned
from stoker.runtime.resources import Settings


class AdapterLoader(Loader):
    """Runs the `View` of the `written` pipeline that a framework needs, and saves what has been trained on.

    A state is often loaded before the framework shows itself, so it names its view, and is loaded in that.
    """

    def __init__(self, root: Node, settings: Settings, shared: SharedEpoch | None = None) -> None:
        self.shared = shared or SharedEpoch(EpochPosition(0))
        super().__init__(root, settings, count=EpochCount(self.shared))
        self.written, self.view = root, WRITTEN
        # Set by a framework that reads ahead, until the loader is moved: where its user is, if that is further back.
        self.behind: Callable[[], Progress | None] | None = None
        # A loaded state from within an epoch, and where it put the loader.
        self.loaded: tuple[Any, EpochPosition] | None = None
        # Where it was before the latest passes that no framework made. The first ones may be in workers, unseen here.
        self._before_looks: EpochPosition | None = self.next_place

    @property
    def next_place(self) -> EpochPosition:
        return self.shared.place

    @property
    def is_running(self) -> bool:
        return self._count.running is not None

    @property
    def is_resuming(self) -> bool:
        """Whether the next pass is the rest of an epoch, which only fits the present view."""
        return self.loaded is not None and self.loaded[1] == self.next_place

    def move(self, place: EpochPosition) -> None:
        """Starts the next pass there, whatever earlier passes still do."""
        self._count.move(place)
        self.shared.reclaim()
        self.behind = self._before_looks = None

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.move(self.next_place)

    def __iter__(self) -> Pass:
        if self.shared.in_workers():  # They have moved the count since the last pass here.
            self._count.move(self.next_place)
            self.shared.reclaim()
        return super().__iter__()

    def training_pass(self) -> Pass:
        """A pass that every rank makes, so it is an epoch however soon after its first element it is left."""
        self.move(self.next_place)
        elements = iter(self)
        self._count.count_newest()
        return elements

    def aside(self) -> Loader:
        """Another loader of the written pipeline, at this epoch, for passes that must not upset a framework's."""
        other = Loader(self.written, self.settings)
        other.set_epoch(self.epoch)
        return other

    def begin_plain_pass(self) -> None:
        """Prepares a pass that no framework makes. It is over the pipeline as written, unless it finishes an epoch."""
        if not self.is_resuming:
            self._change_to(WRITTEN)
        if self._before_looks is None and not self.is_running:
            self._before_looks = self.next_place

    def show(self, view: View) -> None:
        """Makes a framework's next passes run `view`. Where that is a share, plain passes so far do not count: one
        rank may have made them alone, and shares from different epochs overlap."""
        if self._before_looks is not None and (view != WRITTEN or pinned(self.written).traits.own_shard.world > 1):
            self.move(self._before_looks)
        self._change_to(view)

    def _change_to(self, view: View) -> None:
        if view == self.view:
            return
        if self.loaded and self.is_resuming:
            self._load(view, self.loaded[0])
        else:
            self.reroot(view)
            self.move(self.next_place)

    def reroot(self, view: View) -> None:
        """Makes later passes run `view`, and leaves the epoch and any loaded state as they are."""
        if view != self.view:
            root = view.of(self.written)
            self._resolver.reroot(root)
            self.view, self._lookups = view, Lookups(root)

    def bookmark(self) -> Progress:
        """Where the consumer is now, for `state_at`. Unlike a state, it is cheap enough to take at every step."""
        return self._count.bookmark()

    def state_at(self, bookmark: Progress) -> dict[str, Any]:
        state = self._state_at(bookmark)
        return state if self.view == WRITTEN else state | {"view": list(self.view)}

    def state_dict(self) -> dict[str, Any]:
        behind = self.behind() if self.behind else None
        if behind is None and self.shared.in_workers():
            raise StateError(
                "The latest pass ran in a DataLoader's workers, which read ahead by an unknown amount, so no state "
                "would be right. Pass num_workers=0, since the pipeline runs in parallel by itself, or use torchdata's "
                "StatefulDataLoader. Between epochs, call set_epoch() with the next one first."
            )
        return self.state_at(behind or self.bookmark())

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        states = state if isinstance(state, list | tuple) else [state]
        try:
            view = View(*states[0].get("view", ())) if states and isinstance(states[0], Mapping) else self.view
        except TypeError:
            raise StateError("The state is damaged or was edited: its view is not valid. Use an earlier one.") from None
        if view.kind in ("whole", "steps"):
            state = states[0]  # The first rank has read for all, or else all are at the same place.
        self._load(self.view if view.kind == self.view.kind else view, state)

    def _load(self, view: View, state: Any) -> None:
        before = self.view
        self.reroot(view)
        try:
            self.move(self._resolver.place_of(state))
        except BaseException:
            self.reroot(before)
            raise
        within = any(each["cursor"] for each in (state if isinstance(state, list | tuple) else [state]))
        self.loaded = (state, self.next_place) if within else None

    def elements_left(self, states: Sequence[dict[str, Any]]) -> int:
        """The length of the next pass, once `states` are loaded. Where that takes a guess, it is never too short."""
        root, (epoch, _, done) = self._resolver.resolve(), self.next_place
        shard = root.traits.own_shard
        if root.traits.shard and len(states) != shard.world and all(state["epoch"] == epoch for state in states):
            counts = reshard_state(root, [state["cursor"] for state in states], shard, pass_seed_of(epoch)).counts
            if counts is not None:
                return int(counts[shard.rank])
        return min(len(self), (WHOLE - done) * len(self) // WHOLE + 2)


def length_or_none(loader: Loader) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def counted(length: int | None, elements: Pass) -> Iterator[Any]:
    """Ends a pass for a consumer that takes `length` elements and never asks for the end, which is what counts an
    epoch of one element and stops the threads."""
    with contextlib.closing(elements):
        for number, element in enumerate(elements, 1):
            if number == length and any(True for _ in elements):
                raise PipelineError(
                    f"This pass has more than the {length} elements that the framework was told of, since the files "
                    "or the world size have changed. Make the adapter again."
                )
            yield element
