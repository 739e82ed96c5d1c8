"""Runs each task of a stage on the executor that its tuner has chosen, and tells the tuner what that cost."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from time import perf_counter

from stoker.core.chunk import Chunk
from stoker.runtime.chunk_sizer import ChunkSizer, Cost
from stoker.runtime.context import Context
from stoker.runtime.executor import Executor, LocalExecutor, StageJob
from stoker.runtime.lifetime import Lifetime
from stoker.runtime.stalls import Stalls
from stoker.runtime.tuner import Tuner


class StageRunner:
    """The executor, tuner and chunk sizer of one stage. They last across a loader's passes."""

    def __init__(self, job: StageJob, sizer: ChunkSizer, tuner: Tuner, remote: Callable[[], Executor]) -> None:
        """`remote` makes the executor that takes over once the tuner wants other processes."""
        self.name, self.sizer, self.tuner = job.name, sizer, tuner
        self.has_own_thread = True  # even at a width of 0, since its reader is the consumer
        self.drained_in: Lifetime | None = None  # the latest pass in which it has read all its input
        self._job, self._remote, self._changing = job, remote, threading.Lock()
        self._local = LocalExecutor(job.task)
        self._executor: Executor = self._local

    def _current(self) -> Executor:
        if self._executor is self._local and (self.tuner.workers_wanted or self.tuner.choice.processes):
            with self._changing:
                self._executor = self._remote() if self._executor is self._local else self._executor
        return self._executor

    def begin(self, context: Context) -> None:
        self._current().begin(context)

    def run(self, chunk: Chunk, context: Context) -> Iterator[tuple[Chunk, int]]:
        """Yields results with their sizes: one, or several if the rows turn out much slower or larger than those
        before them. Each but the last has `unfinished` set."""
        row_bytes, state_at = chunk.nbytes() // len(chunk.tags), chunk.state_at
        context = context.divided(self.sizer.most_bytes, 5 * self.sizer.seconds + 0.035, self.sizer.row_multiple)
        for result, cost in Stalls.of(context.lifetime).watched(self.name, self._current().run(chunk, context)):
            if result.failures:
                self._job.name_failures(result)
            result.state_at, size = state_at, result.nbytes()
            cost = Cost(cost.rows, max(row_bytes * cost.rows, size), *cost[2:])
            self.sizer.check_fits(cost, self.name)
            crowded = width if (width := self.tuner.choice.width) > self.tuner.bounds.cores else 0
            trained = perf_counter() - self.tuner.consumer.waited_seconds()
            self.sizer.observe(cost, crowded=crowded, surprised=bool(result.unfinished), trained=trained)
            self.tuner.observe(cost)
            yield result, size

    def release(self) -> None:
        self._executor.release()
