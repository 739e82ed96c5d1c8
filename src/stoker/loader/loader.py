"""The loader: a pipeline with its settings, its epoch and its state."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from stoker.diagnose import profiling
from stoker.diagnose.history import History
from stoker.errors import StokerError, whole_number
from stoker.loader import state as saved
from stoker.loader.epochs import EpochCount, LoopCount
from stoker.loader.iterator import Pass, Progress
from stoker.loader.lookups import Lookups
from stoker.loader.resolve import CLOSED, Resolver, resolving
from stoker.loader.scopes import allowance, new_resources, new_scope
from stoker.plan.node import Node
from stoker.plan.tree import chain_label, pinned
from stoker.planner.explain import explain
from stoker.planner.passes import plan
from stoker.runtime.resources import Settings
from stoker.runtime.skipped import Skipped

if TYPE_CHECKING:
    from stoker.diagnose.report import Report


def _report_on(history: History) -> Report:
    from stoker.diagnose.assemble import report_on_pipeline  # Most runs never ask for one.

    return report_on_pipeline(history)


def one_pass(root: Node, settings: Settings, count: LoopCount | None = None) -> Pass:
    """A pass with no loader. With a `count` it is the user's own `for` loop, and without, a look at epoch 0."""
    resources, root = new_resources(settings), pinned(root, lazily=True)
    with resolving(settings) as lifetime:
        planned = lifetime.run(plan, root)
    progress, report = count.begin(root, planned) if count else (Progress(saved.EpochPosition(0)), lambda: None)
    history = History(resources, _report_on)
    history.may_start_thread = False  # Nobody can ask for its report, unless the script is being profiled.
    if count and profiling.current:
        history = profiling.current.loop(chain_label(root), history)
        history.follow(root, planned, resources)
    progress.followed = count is None
    scope = new_scope(resources, progress.start.epoch)
    scope.lifetime.on_stop(resources.close)
    return Pass(planned, scope, progress, report, history)


class Loader:
    """Runs a dataset. Each pass over it is the next epoch. Make one with `Dataset.loader`.

    >>> import stoker
    >>> numbers = stoker.range(6).batch(2)
    >>> with numbers.loader() as loader:
    ...     first = next(iter(loader))
    ...     state = loader.state_dict()
    >>> with numbers.loader() as loader:
    ...     loader.load_state_dict(state)
    ...     [batch.tolist() for batch in loader]
    [[2, 3], [4, 5]]
    """

    def __init__(self, root: Node, settings: Settings, sharers: int = 1, count: EpochCount | None = None) -> None:
        self.settings, self._count = settings, count or EpochCount()
        self._sharers, self._resources = sharers, new_resources(settings, sharers)
        self._history = History(self._resources, _report_on)
        if profiling.current:
            profiling.current.loader(chain_label(root), self._history)
        self._resolver = Resolver(root, settings, functools.partial(self._history.follow, resources=self._resources))
        self._lookups = Lookups(root)
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()

    def __iter__(self) -> Pass:
        """Starts the next epoch, or goes on from a loaded state. The iterator's `close()` stops it at once."""
        if self._resolver.closed:
            raise StokerError(CLOSED)
        if not self._history.stopwatch.passes:  # A launcher may have started the other ranks since this was made.
            self._resources.resize(*allowance(self._sharers))
        root = self._resolver.resolve(fresh_epoch=self._count.next.place.cursor is None)
        kind = Pass
        if self.settings.progress:
            from stoker.loader.bar import PassWithBar

            kind = PassWithBar
        progress, report = self._count.begin(self._resolver.root, root, dataclasses.astuple(self.settings))
        started = kind(root, new_scope(self._resources, progress.start.epoch), progress, report, self._history)
        self._passes.add(started)
        if self._resolver.closed:  # Another thread has closed it meanwhile, and did not find this pass.
            started.close()
            raise StokerError(CLOSED)
        return started

    def __len__(self) -> int:
        """The elements in a whole epoch. A TypeError where that would take a scan."""
        return self._resolver.run(self._lookups.known_length, self._resolver.root if self._count.running else None)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch of the pass that is under way, or else of the next one."""
        running = self._count.running
        return (running.start if running else self._count.next.place).epoch

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next pass. Picking that of a state just loaded keeps its place."""
        epoch, place = whole_number("epoch", epoch), self._count.next.place
        self._count.move(place if epoch == place.epoch else saved.EpochPosition(epoch))

    def state_dict(self) -> dict[str, Any]:
        """What the consumer has received, as plain JSON data. It works during a pass and after `close`."""
        return self._state_at(self._count.bookmark())

    def _state_at(self, bookmark: Progress) -> dict[str, Any]:
        root = self._resolver.latest()
        return saved.save(bookmark.place(root), self._resolver.identity, root.traits.own_shard)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next pass go on from `state`. After a `StateError` the loader is as it was.

        A list of every rank's state can be from another world size: what they had left is then shared out.
        """
        self._count.move(self._resolver.place_of(state))

    @property
    def skipped(self) -> list[Skipped]:
        """What `ignore_errors` has dropped, each once. It can be ahead of the consumer, by the prefetch."""
        return list(self._resources.skipped.values())

    def explain(self) -> str:
        """The plan, with what each stage has cost so far."""
        planned = self._resolver.latest()
        return explain(self._resolver.root, planned, self._resources)

    def report(self) -> Report:
        """Whether the loop has waited for input, where, and what to change. Print it, or `save` it.

        It works during a pass, after it, after an error and after `close`.
        """
        self._resolver.latest()
        return self._history.report()

    def close(self) -> None:
        """Stops every pass. It may be called from any thread, and again."""
        self._resolver.close()
        for running in list(self._passes):
            running.close()
        self._resources.close()

    def __enter__(self) -> Self:
        """The loader is closed when the block ends."""
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
