"""What the statistics cost on `records` and `tiny`, and what sampling adds. The consumer does nothing at all.

Users cannot turn statistics off, so they are patched out here, but for the waits that the tuner needs. Sampling is
forced on for every stage, though `records` has no Python code for it and would have none.
"""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import time
from typing import Any
from unittest import mock

from benchmarks.contract import Contender, Job, Options, Row, in_turn
from benchmarks.process import process
from benchmarks.report import verdict
from benchmarks.workloads import records, tiny

_MOST = {"statistics": 0.02, "sampling": 0.05}
_MODES = ["none", "statistics", "sampling"]
# A shared machine drifts by more than is to be measured, so runs are short, many and close together.
_TURNS_PER_ROUND = 50
_REPEATS = 1


def _patches(mode: str) -> list[Any]:
    from stoker.diagnose import history
    from stoker.diagnose.stopwatch import Stopwatch
    from stoker.plan import step
    from stoker.plan.node import Scope

    if mode == "sampling":
        return [
            mock.patch.object(history, "_SAMPLED_FROM_SECONDS", 0),
            mock.patch.object(history.History, "_sampled", lambda self: {meter for _, meter in self._meters()}),
        ]
    if mode == "statistics":
        return [mock.patch.object(history.History, "_sampled", return_value=set())]
    return [
        mock.patch.object(Scope, "metered", lambda self, node, cursor: cursor),
        mock.patch.object(step, "_measured", lambda step, chunk, context: step.apply(chunk, context)),
        mock.patch.object(Stopwatch, "begin_wait", lambda self, turn: self.consumer.begin_wait()),
        mock.patch.object(history.History, "end_wait", lambda self, lifetime: self.stopwatch.consumer.end_wait()),
    ]


def timed(subject: Contender, job: Job, mode: str) -> tuple[float, float]:
    """The seconds, and the CPU seconds."""
    dataset: Any = subject.variants(job)[0].build()
    with contextlib.ExitStack() as stack:
        for patch in _patches(mode):
            stack.enter_context(patch)
        loader = stack.enter_context(dataset.repeat(_REPEATS).loader())
        start, cpu = time.perf_counter(), time.process_time()
        for _ in loader:
            pass
        return time.perf_counter() - start, time.process_time() - cpu


@dataclasses.dataclass(frozen=True)
class Overhead:
    name: str
    workload: Any

    def run(self, options: Options) -> Row:
        subject, job = self.workload.subject, self.workload.job(options)
        runs: dict[str, list[tuple[float, float]]] = {mode: [] for mode in _MODES}
        with process(subject.name) as own:
            own.call(timed, subject, job, "sampling")
            for turn in range(options.rounds * _TURNS_PER_ROUND):
                for mode in in_turn(_MODES, turn):
                    runs[mode].append(own.call(timed, subject, job, mode))

        def added(mode: str, field: int) -> list[float]:
            """To the mode before it, in each turn."""
            pairs = zip(runs[mode], runs[_MODES[_MODES.index(mode) - 1]], strict=True)
            return [ours[field] / base[field] - 1 for ours, base in pairs]

        costs = {mode: statistics.median(added(mode, 0)) for mode in _MOST}
        quartiles = {mode: statistics.quantiles(added(mode, 0)) for mode in _MOST}
        return Row(
            self.name,
            "; ".join(f"{mode} {cost:+.1%}" for mode, cost in costs.items()),
            "-",
            "-",
            "; ".join(verdict(f"{mode} under {most:.0%}", costs[mode] < most) for mode, most in _MOST.items()),
            "-",
            "; ".join(f"{statistics.median(added(mode, 1)):+.1%}" for mode in _MOST),
            "-",
            (
                f"time added, as the median of {len(runs['none'])} pairs. The middle half: "
                + "; ".join(f"{mode} {low:+.1%} to {high:+.1%}" for mode, (low, _, high) in quartiles.items()),
            ),
        )


RECORDS = Overhead("overhead-records", records.RECORDS)
TINY = Overhead("overhead-tiny", tiny.TINY)
