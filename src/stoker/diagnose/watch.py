"""`stoker.watch`: the verdict for a loader that is not Stoker's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from stoker.diagnose import verdict
from stoker.diagnose.history import History
from stoker.diagnose.report import Advice, Report, Stage
from stoker.errors import PipelineError
from stoker.machine import limits
from stoker.runtime.lifetime import Lifetime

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
    """It gives the same elements, and passes on `len` and every attribute."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable, self._history = iterable, History()

    def __iter__(self) -> Iterator[T]:
        return _Pass(self._iterable, self._history)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def report(self) -> Report:
        """Whether the loop has waited for it. It works during a pass, after it, and after an error."""
        history, iterable = self._history, self._iterable
        name = str(getattr(iterable, "__name__", type(iterable).__name__))
        now = history.stopwatch.read()
        start = history.marks[0].reading if history.marks else now
        report = verdict.judge(name, "batches", start, now, start.waited)
        waited, workers = report.wait_fraction * report.seconds, getattr(iterable, "num_workers", None)
        stage = Stage(
            0,
            name,
            placement=f"{workers} workers" if isinstance(workers, int) and workers else "the trainer's thread",
            why="it is not Stoker's, so only the waits for it can be seen",
            rows=report.elements,
            rate=report.rate,
            load=report.wait_fraction,
            seconds=waited,
            other_seconds=waited,
        )
        return dataclasses.replace(
            report,
            bottleneck=stage if report.input_bound else None,
            stages=(stage,),
            advice=_more_workers(report, workers) if report.input_bound and isinstance(workers, int) else (),
            cores=limits.cores(),
            gpus=verdict.gpus_of(history),
            timeline=tuple(verdict.waits(history)),
        )


def _more_workers(report: Report, workers: int) -> tuple[Advice, ...]:
    """For a DataLoader. Without workers a batch takes as long as the wait for it; with them, each is never idle."""
    each, step = 1 / report.rate, (1 - report.wait_fraction) / report.rate
    work = each * workers if workers else each - step
    wanted = min(math.ceil(1.2 * work / max(step, 1e-9)), limits.cores())
    rate = 1 / max(step, work / wanted)
    if wanted <= workers or rate < 1.1 * report.rate:
        return ()
    text = f"It has {workers} workers, and this machine has {limits.cores()} cores. Give it more."
    code = f"DataLoader(..., num_workers={wanted}, persistent_workers=True)"
    return (Advice("workers", text, code, rate, rate / report.rate, 0),)


class _WatchedIterator(Watched[T]):
    """An iterator is its own one pass."""

    def __init__(self, iterable: Iterable[T]) -> None:
        super().__init__(iterable)
        self._pass = _Pass(iterable, self._history)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return next(self._pass)


class _Count:
    """Apart from its pass, which the stopwatch must not keep alive."""

    count = 0

    def given(self) -> int:
        return self.count


class _Pass(Generic[T]):
    def __init__(self, iterable: Iterable[T], history: History) -> None:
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
        try:
            element = next(self._iterator)
        except BaseException:
            history.end_wait(self._lifetime)
            self._close()
            raise
        history.end_wait(self._lifetime)
        count.count += 1
        return element

    def _close(self) -> None:
        self._history.end(self._count, whole=False)
        self._lifetime.close()

    def __del__(self) -> None:
        self._close()
