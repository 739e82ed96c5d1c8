"""Keeps as many models loaded as fit in a budget.

No call waits while it has a model in use, and only one at a time waits for room. So whatever that one waits for is
running, and will end.
"""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from stoker.errors import BudgetError, PipelineError
from stoker.machine import limits
from stoker.models import heap, runtimes, trial
from stoker.models.engine import Engine, Feeds, Recipe, Signature
from stoker.runtime.memory import format_size, parse_size

_LEAST_TRIAL_BYTES = 8_000_000
_GIVEN_BACK_FROM = 4_000_000  # bytes of working memory


class _Call(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    outputs: frozenset[str]

    def covers(self, other: _Call) -> bool:
        """It takes at least as much memory."""
        return self.outputs >= other.outputs and all(
            name in self.shapes
            and len(shape) == len(self.shapes[name])
            and all(map(int.__ge__, self.shapes[name], shape))
            for name, shape in other.shapes.items()
        )


@dataclasses.dataclass(eq=False)
class _Model:
    recipe: Recipe
    turn: threading.Lock = dataclasses.field(default_factory=threading.Lock)  # It was measured for one call at a time.
    measures: list[tuple[_Call, trial.Measure]] = dataclasses.field(default_factory=list)
    declined: list[_Call] = dataclasses.field(default_factory=list)
    engine: Engine | None = None
    in_use: bool = False

    def measure_for(self, call: _Call) -> trial.Measure | None:
        return min((m for known, m in self.measures if known.covers(call)), key=lambda m: m.size, default=None)


class ModelPool:
    """A budget that models share. Give it to each as `Predict(path, pool=pool)`.

    A model is loaded when it is called. To make room, the least recently used that are not in use are unloaded. One
    that cannot fit even alone raises `BudgetError`.
    """

    def __init__(self, memory: int | str) -> None:
        self.memory = parse_size(memory)
        if not limits.resident_bytes(os.getpid()):
            raise PipelineError("ModelPool measures memory through /proc, which this system lacks. Use Predict alone.")
        self._models: dict[str, _Model] = {}
        self._sizes: dict[_Model, int] = {}  # of those loaded, from the least recently used
        self._changed = threading.Condition()  # guards `_sizes`, `_short` and each model's `in_use`
        self._short = False  # A call waits for room. No other may start, or busy models could keep it out for ever.
        self._admitting = threading.Lock()  # Its holder alone adds to the memory that is taken.
        # Weights are allocated and freed on one thread, since memory can be given back only from one's own heap.
        self._keeper = ThreadPoolExecutor(1, "stoker models")

    @property
    def loaded(self) -> dict[str, int]:
        """The bytes that each loaded model takes, by its path, from the least recently used."""
        sizes: dict[str, int] = {}
        with self._changed:
            for model, size in self._sizes.items():
                sizes[model.recipe.path] = sizes.get(model.recipe.path, 0) + size
        return sizes

    def clear(self) -> None:
        """Unloads every model, once it is not in use. They are loaded again when called."""
        with self._admitting:
            self._make_room(self.memory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()

    def __repr__(self) -> str:
        sizes = self.loaded.values()
        return f"ModelPool({len(sizes)} loaded, {format_size(sum(sizes))} of {format_size(self.memory)})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise PipelineError("A ModelPool cannot be pickled, since each copy would spend the whole budget. Use threads.")

    def _model(self, recipe: Recipe) -> _Model:
        return self._models.get(key := repr(recipe)) or self._models.setdefault(key, _Model(recipe))

    def _signature(self, recipe: Recipe) -> Signature:
        model = self._model(recipe)
        if not model.measures:
            runtimes.library(recipe)
            with self._admitting:
                self._measure(model, _Call({}, frozenset()), None)
        return model.measures[0][1].signature

    def _run(self, recipe: Recipe, feeds: Feeds, outputs: list[str]) -> list[Any]:
        model = self._model(recipe)
        call = _Call({name: value.shape for name, value in feeds.items()}, frozenset(outputs))
        with model.turn:
            try:
                measure = self._take(model, call) or self._admit(model, call, feeds)
                assert model.engine
                results = model.engine.run(feeds, outputs)
                if measure.working > _GIVEN_BACK_FROM:
                    heap.give_back(measure.working)
                return results
            finally:
                with self._changed:
                    model.in_use = False
                    if model in self._sizes:
                        self._sizes[model] = self._sizes.pop(model)
                    self._changed.notify_all()

    def _take(self, model: _Model, call: _Call) -> trial.Measure | None:
        """Puts it in use, if it is loaded and has room for this call."""
        measure = model.measure_for(call)
        with self._changed:
            self._changed.wait_for(lambda: not self._short)
            model.in_use = measure is not None and measure.size <= self._sizes.get(model, 0)
        return measure if model.in_use else None

    def _admit(self, model: _Model, call: _Call, feeds: Feeds) -> trial.Measure:
        with self._admitting:
            measure = self._measure(model, call, feeds)
            self._unload(model)
            self._make_room(measure.peak)
            if measure.peak > (free := limits.free_memory()):
                raise _no_memory(model.recipe, free)

            def load() -> None:
                model.engine = model.recipe.load(lean=True)
                with self._changed:
                    self._sizes[model] = measure.size

            model.in_use = True
            self._keep(load, measure.peak)
        return measure

    def _measure(self, model: _Model, call: _Call, feeds: Feeds | None) -> trial.Measure:
        """A trial takes its memory from the budget. It gets a guess at first, so as to unload few others."""
        if measure := model.measure_for(call):
            return measure
        recipe, needed = model.recipe, ""
        if recipe.size <= self.memory and not any(map(call.covers, model.declined)):
            guess = max((known.peak for _, known in model.measures), default=recipe.size) + _LEAST_TRIAL_BYTES
            room = 0
            while room < self.memory:
                self._make_room(min(max(guess, 2 * room), self.memory))
                room, free = self.memory - sum(self.loaded.values()), limits.free_memory()
                if measure := trial.measure(recipe, feeds, sorted(call.outputs), min(room, free)):
                    if measure.peak > self.memory:
                        needed = f"{format_size(measure.peak)} at its peak, which is "
                        break
                    model.measures.append((call, measure))
                    return measure
                if free < room:
                    raise _no_memory(recipe, free)
            model.declined.append(call)
        shapes = ", ".join(f"{name!r} {shape}" for name, shape in call.shapes.items())
        raise BudgetError(
            f"{recipe.path} ({format_size(recipe.size)} on disk) needs {needed}more than the pool's "
            + format_size(self.memory)
            + (f", to run on {shapes}. Use smaller batches, " if shapes else ", to load. Use a smaller model, ")
            + "shrink it, or raise memory=."
        )

    def _make_room(self, size: int) -> None:
        try:
            while True:
                with self._changed:
                    if sum(self._sizes.values()) + size <= self.memory:
                        return
                    if (idle := next((model for model in self._sizes if not model.in_use), None)) is None:
                        self._short = True
                        self._changed.wait()
                        continue
                    freed = self._sizes.pop(idle)
                self._drop(idle, freed)
        finally:
            with self._changed:
                self._short = False
                self._changed.notify_all()

    def _unload(self, model: _Model) -> None:
        with self._changed:
            freed = self._sizes.pop(model, 0)
        if freed:
            self._drop(model, freed)

    def _drop(self, model: _Model, size: int) -> None:
        self._keep(lambda: setattr(model, "engine", None), size)

    def _keep(self, change: Callable[[], None], freed: int) -> None:
        def work() -> None:
            try:
                change()
            finally:
                heap.give_back(freed)

        self._keeper.submit(work).result()


def _no_memory(recipe: Recipe, free: int) -> BudgetError:
    return BudgetError(
        f"{recipe.path} needs more than the {format_size(free)} that this machine has free. Free some, or lower the "
        "pool's memory= so that it unloads other models sooner."
    )
