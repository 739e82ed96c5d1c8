"""Resolves a pipeline before a pass: looks at its inputs as they are now, and plans it again if they have changed.

Planning may need a length, and so build an index or fill a cache. Such work follows the settings of the loader.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from stoker.errors import StateError, StokerError
from stoker.loader import state
from stoker.loader.scopes import LOOKING, new_resources, new_scope, pass_seed_of
from stoker.loader.versions import Versions
from stoker.plan.node import Node, Scope
from stoker.plan.tree import pinned
from stoker.planner.mix_files import mixing_less
from stoker.planner.passes import plan
from stoker.runtime.lifetime import Lifetime, Stopped, current
from stoker.runtime.resources import Settings

Result = TypeVar("Result")
CLOSED = "This loader is closed. Make another with `dataset.loader()`."


def resolving(settings: Settings) -> contextlib.closing[Lifetime]:
    """Returns a lifetime in which to run work that may read files outside a pass, with a loader's settings."""
    lifetime = Lifetime()
    lifetime.kept[Settings] = settings
    return contextlib.closing(lifetime)


def scope_for_filling(inline: bool) -> Scope:
    """Returns the scope in which a cache is filled outside a pass. A loader that is resolving lends its settings."""
    outer = current.lifetime
    settings = outer.kept.get(Settings) if outer else None
    scope = new_scope(new_resources(LOOKING if inline else settings or Settings()), 0)
    scope.lifetime.on_stop(scope.resources.close)
    if outer and settings:
        outer.on_stop(scope.lifetime.stop)
    scope.resources.consumer.begin_wait()  # The caller waits throughout, which is what makes the tuner widen.
    return scope


class Resolver:
    """A loader's pipeline, with its plan and with what a state must agree with."""

    def __init__(self, root: Node, settings: Settings, on_plan: Callable[[Node, Node], None]) -> None:
        """`on_plan` is told the pipeline and its plan, whenever there is a new one."""
        self.root, self._settings, self._on_plan = root, settings, on_plan
        self.identity = state.Identity([], Versions(root))
        self._plan: Node | None = None
        self._mixes_less = False  # see `mixing_less`
        self._under_way: set[Lifetime] = set()
        self.closed = False

    def run(self, call: Callable[..., Result], *arguments: Any) -> Result:
        """Makes a call that may read files outside a pass. `close` cancels it."""
        with resolving(self._settings) as lifetime:
            self._under_way.add(lifetime)
            try:
                return lifetime.run(call, *arguments)
            except Stopped:
                if self.closed:
                    raise StokerError(CLOSED) from None
                raise
            finally:
                self._under_way.discard(lifetime)

    def close(self) -> None:
        self.closed = True
        for lifetime in list(self._under_way):
            lifetime.stop()

    def resolve(self, *, fresh_epoch: bool = False) -> Node:
        """Returns the plan for the inputs as they are now."""
        return self.run(self._resolve, fresh_epoch)

    def _resolve(self, fresh_epoch: bool) -> Node:
        if fresh_epoch and self._mixes_less:
            self._mixes_less, self._plan = False, None
        root = pinned(self.root, lazily=True)
        if self._plan is None or root is not self.root:
            planned = plan(mixing_less(root) if self._mixes_less else root, self._settings.executor)
            self.root, self._plan = root, planned
            self._on_plan(root, planned)
        self.identity = self.identity.of(self._plan)
        return self._plan

    def latest(self) -> Node:
        """The plan of the latest pass, with no new look at the inputs."""
        return self._plan or self.resolve()

    def reroot(self, root: Node) -> None:
        """Makes later passes run another pipeline over the same sources."""
        self.root, self._plan = root, None

    def place_of(self, saved: Any) -> state.EpochPosition:
        """Returns where a state, or a list of every rank's, resumes. After a `StateError` nothing has changed."""
        try:
            return self._load(saved)
        except StateError as error:
            # It may be from an epoch that was begun by a release whose shuffles mixed fewer files.
            before = self._mixes_less, self._plan, self.identity
            self._mixes_less, self._plan = not self._mixes_less, None
            try:
                return self._load(saved)
            except StateError:
                self._mixes_less, self._plan, self.identity = before
                self._on_plan(self.root, self.latest())
                raise error from None

    def _load(self, saved: Any) -> state.EpochPosition:
        planned = self.resolve()
        return self.run(state.load, saved, self.identity, planned, pass_seed_of)
