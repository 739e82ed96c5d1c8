"""A loader feeds a trainer that runs Python bytecode, and that asks for batches half as fast as they could come."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
from typing import NamedTuple

from benchmarks import epochs
from benchmarks.contract import Contender, Job, Options, Row, in_turn
from benchmarks.digest import require_same
from benchmarks.process import Process, process
from benchmarks.report import rate_text, verdict
from benchmarks.throughput import Throughput
from benchmarks.trainer import Training, train
from benchmarks.workloads import images, records

_MOST_WAITING = 0.03
_FEWEST_EPOCHS, _ROUND_SECONDS = 3, 3.0
_FREE_RUNS = 3


class _Case(NamedTuple):
    name: str
    contender: Contender
    step_seconds: float
    epochs: int


@dataclasses.dataclass(frozen=True)
class BusyTrainer:
    """The contenders of `workload` must heed `Job.epochs`."""

    name: str
    workload: Throughput

    def run(self, options: Options) -> Row:
        entered = options.entered([c for c in self.workload.contenders if c.role != "limit"])
        job = self.workload.job(options)
        chosen = {c: self.workload.choose(c, job) for c in entered}
        with contextlib.ExitStack() as stack:
            processes = {c: stack.enter_context(process(c.name)) for c in entered}
            cases = self._cases({c: _free_seconds(processes[c], c, job, chosen[c]) for c in entered}, job)
            rounds: dict[_Case, list[Training]] = {case: [] for case in cases}
            for number in range(options.rounds):
                for case in in_turn(cases, number):
                    c, repeated = case.contender, dataclasses.replace(job, epochs=case.epochs)
                    rounds[case].append(processes[c].call(train, c, repeated, chosen[c], case.step_seconds))
            for c in entered:
                processes[c].call(epochs.enter, c, dataclasses.replace(job, epochs=2), chosen[c])
                stack.callback(processes[c].call, epochs.leave, c)
            require_same({c.name: processes[c].call(epochs.digested, c, self.workload.digest) for c in entered})
        return self._row(rounds, chosen, job)

    def _cases(self, free_seconds: dict[Contender, float], job: Job) -> list[_Case]:
        def case(name: str, contender: Contender, step_seconds: float) -> _Case:
            epoch_seconds = _batches(job) * max(step_seconds, free_seconds[contender])
            return _Case(name, contender, step_seconds, max(_FEWEST_EPOCHS, round(_ROUND_SECONDS / epoch_seconds)))

        cases = [case(c.name, c, 2 * seconds) for c, seconds in free_seconds.items()]
        if ours := free_seconds.get(self.workload.subject):
            cases += [case(f"{c.name} at Stoker's step", c, 2 * ours) for c in free_seconds if c.role == "peer"]
        return cases

    def _row(self, rounds: dict[_Case, list[Training]], chosen: dict[Contender, str], job: Job) -> Row:
        medians = {case: Training(*map(statistics.median, zip(*runs, strict=True))) for case, runs in rounds.items()}
        ours = next((one for case, one in medians.items() if case.contender.role == "subject"), None)
        peers = {case: one for case, one in medians.items() if case.contender.role == "peer"}

        def note(case: _Case) -> str:
            waits, median = [one.waiting for one in rounds[case]], medians[case]
            return (
                f"{case.name} ({chosen[case.contender]}): {case.epochs} epochs with steps of "
                f"{case.step_seconds * 1e3:.2f} ms, {rate_text(job.rows / _batches(job) / median.batch_seconds)} "
                f"rows/s, waits {min(waits):.1%} to {max(waits):.1%}, "
                f"first batch in {median.first_wait_seconds * 1e3:.0f} ms"
            )

        return Row(
            self.name,
            _text(ours) if ours else "-",
            "; ".join(f"{case.name} {_text(one)}" for case, one in peers.items()) or "-",
            "-",
            verdict(f"waits under {_MOST_WAITING:.0%}", ours.waiting < _MOST_WAITING if ours else None),
            "-",
            " / ".join(f"{one.cpu_seconds:.2f}" if one else "-" for one in (ours, next(iter(peers.values()), None))),
            "-",
            tuple(map(note, rounds)),
        )


def _batches(job: Job) -> int:
    return math.ceil(job.rows / job.batch_size)


def _free_seconds(own: Process, contender: Contender, job: Job, variant: str) -> float:
    """The time for each batch when nothing is done with it."""
    repeated = dataclasses.replace(job, epochs=_FEWEST_EPOCHS)
    runs = [own.call(train, contender, repeated, variant, 0.0) for _ in range(1 + _FREE_RUNS)]
    return statistics.median(run.batch_seconds for run in runs[1:])


def _text(training: Training) -> str:
    return f"waits {training.waiting:.1%}, bytecode takes {training.slowdown:+.0%}"


RECORDS = BusyTrainer("busy-trainer", records.RECORDS)
IMAGES = BusyTrainer("busy-trainer-images", images.IMAGES)
