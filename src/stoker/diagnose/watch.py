"""`stoker.watch`: times a loop over a loader that is not Stoker's, and reports on that."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from time import perf_counter, thread_time
from typing import Any, Generic, Self, TypeVar

from stoker.diagnose import profiling, verdict
from stoker.diagnose.findings import Advice, Stage
from stoker.diagnose.history import History
from stoker.diagnose.report import Report
from stoker.errors import PipelineError
from stoker.runtime.lifetime import Lifetime
from stoker.runtime.resources import Resources, Settings
from stoker.runtime.statistics import STALL_SECONDS, Activity
from stoker.system import limits

T = TypeVar("T")


def watch(iterable: Iterable[T]) -> Watched[T]:
    """Wraps a DataLoader, a tf.data dataset or any other iterable. Loop over the result, then print its `report()`.

    >>> batches = watch([[1, 2], [3, 4]])
    >>> list(batches), batches.report().input_bound  # too short to judge
    ([[1, 2], [3, 4]], None)
    """
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise PipelineError(f"watch needs something to loop over, such as a DataLoader, but was given {iterable!r}.")
    return _WatchedIterator(iterable) if isinstance(iterable, Iterator) else Watched(iterable)


class Watched(Generic[T]):
    """Gives the iterable's elements, and passes on `len`, `with`, and the getting and setting of public attributes."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable, self._stage = iterable, _ForeignStage(iterable)
        self._history = History(Resources(Settings(), cores=1, default_budget=0), self._stage.report)
        if profiling.current:
            profiling.current.loader(self._stage.name, self._history)

    def __iter__(self) -> Iterator[T]:
        return _Pass(self._iterable, self._history, self._stage)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._iterable, name, value)

    def __enter__(self) -> Self:
        if isinstance(self._iterable, AbstractContextManager):
            self._iterable.__enter__()
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._iterable.__exit__(*error) if isinstance(self._iterable, AbstractContextManager) else None

    def report(self) -> Report:
        """Whether the loop has waited for it. It works during a pass, after it, and after an error."""
        return self._history.report()


class _ForeignStage:
    """What is known of another library's loader. It keeps neither the loader nor its workers alive."""

    def __init__(self, iterable: Any) -> None:
        self.name = str(getattr(iterable, "__name__", type(iterable).__name__))
        workers = getattr(iterable, "num_workers", None)
        self._workers = workers if isinstance(workers, int) else None
        self._restarts_workers = bool(self._workers) and getattr(iterable, "persistent_workers", None) is False
        self.cpu_seconds = self.core_seconds = 0.0  # of the loop's thread, within its waits after start-up

    def report(self, history: History) -> Report:
        now, workers = history.stopwatch.read(), self._workers
        start = history.moments[0].reading if history.moments else now
        report = verdict.judge(self.name, "batches", start, now, start.waited)
        waited = report.wait_fraction * report.seconds
        cpu = min(self.cpu_seconds, waited)
        core = min(self.core_seconds, waited - cpu)
        own = "the trainer's thread" if workers == 0 or cpu + core > waited / 2 else "the trainer's thread or its own"
        advice: tuple[Advice, ...] = ()
        if report.input_bound and workers is not None:
            restart = now.since(start).restart_seconds
            keep = self._restarts_workers and restart > waited / 2
            advice = _keep_workers(report, restart) if keep else _more_workers(report, workers)
        stage = Stage(
            0,
            self.name,
            placement=_count(workers) if workers else own,
            workers=workers or 1,
            why="it is not Stoker's, so only the waits for it can be seen",
            rows=report.elements,
            rate=report.rate,
            load=report.wait_fraction,
            seconds=waited,
            cpu_seconds=cpu,
            core_seconds=core,
            other_seconds=waited - cpu - core,
        )
        return dataclasses.replace(
            report,
            bottleneck=stage if report.input_bound else None,
            stages=(stage,),
            advice=advice,
            cores=limits.cores(),
            gpus=verdict.gpu_loads(history.gpus, history.stopwatch),
            timeline=tuple(verdict.waits(history.stopwatch)),
        )


def _count(workers: int) -> str:
    return f"{workers} worker{'s' * (workers != 1)}"


def _keep_workers(report: Report, restart_seconds: float) -> tuple[Advice, ...]:
    rate = report.elements / (report.seconds - restart_seconds)
    text = (
        "Most of the waiting is for the first batch of each epoch, while the workers start anew. Keep them. The rate "
        "is for no wait there at all."
    )
    return (Advice("epochs", text, "DataLoader(..., persistent_workers=True)", rate, rate / report.rate, 0),)


def _more_workers(report: Report, workers: int) -> tuple[Advice, ...]:
    """Advice for a DataLoader. Without workers a batch takes as long as the wait for it; with them, none is idle."""
    each, step = 1 / report.rate, (1 - report.wait_fraction) / report.rate
    work = each * workers if workers else each - step
    wanted = min(math.ceil(1.2 * work / max(step, 1e-9)), limits.cores())
    rate = 1 / max(step, work / wanted)
    if wanted <= workers or rate < 1.1 * report.rate:
        return ()
    text = f"It has {_count(workers)}, and this machine has {limits.cores()} cores. Give it more."
    code = f"DataLoader(..., num_workers={wanted}, persistent_workers=True)"
    return (Advice("workers", text, code, rate, rate / report.rate, 0),)


class _WatchedIterator(Watched[T]):
    """An iterator is its own one pass."""

    def __init__(self, iterable: Iterable[T]) -> None:
        super().__init__(iterable)
        self._pass = _Pass(iterable, self._history, self._stage)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return next(self._pass)


class _Count:
    """How many elements a pass has given. The stopwatch holds this, since it must not keep the pass alive."""

    count = 0

    def given(self) -> int:
        return self.count


class _Pass(Generic[T]):
    def __init__(self, iterable: Iterable[T], history: History, stage: _ForeignStage) -> None:
        self._stage, self._activity = stage, Activity()
        self._history, self._count, self._lifetime = history, _Count(), Lifetime()
        history.begin_wait(self._count)  # A DataLoader starts its workers here.
        try:
            self._iterator = iter(iterable)
        finally:
            history.end_wait(self._lifetime)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        history, count = self._history, self._count
        if count.count == 1:
            history.warmed()
        history.begin_wait(count)
        start, start_cpu = perf_counter(), thread_time()
        try:
            element = next(self._iterator)
        except BaseException:
            history.end_wait(self._lifetime)
            self._close()
            raise
        if history.moments:
            self._stage.cpu_seconds += (cpu := thread_time() - start_cpu)
            if (stalled := perf_counter() - start - cpu) > STALL_SECONDS:
                self._stage.core_seconds += self._activity.waited_for_core(stalled)
        history.end_wait(self._lifetime)
        count.count += 1
        return element

    def _close(self) -> None:
        self._history.end(self._count, whole=False)
        self._lifetime.close()

    def __del__(self) -> None:
        self._close()
