"""Races Stoker with no settings against the best of a sweep of hand-set executors and workers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import statistics
import sys
import time
from typing import Any, NamedTuple

from benchmarks import tree
from benchmarks.contract import BenchmarkError, Job, Options, Row, in_turn
from benchmarks.digest import Digest, require_same
from benchmarks.epochs import Epoch, rows_in
from benchmarks.process import process
from benchmarks.report import rate_text, verdict
from benchmarks.throughput import Throughput

_MUST = 0.9
_FINALISTS = 3
_TRIAL_SECONDS, _ROUND_SECONDS = 0.3, 1.0
# A poor setting can need minutes for an epoch, so one is given up after this many times the span that was asked for.
_PATIENCE = 5


class Setting(NamedTuple):
    executor: str | None = None
    workers: int | None = None

    def __str__(self) -> str:
        return f"{self.executor} x{self.workers}" if self.workers else self.executor or "no settings"


SETTINGS = (Setting("inline"), *(Setting(kind, count) for kind in ("threads", "processes") for count in (1, 2, 4)))


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The subject of `workload` must build a `Dataset`."""

    workload: Throughput
    settings: tuple[Setting, ...] = SETTINGS

    @property
    def name(self) -> str:
        return f"tuner-{self.workload.name}"

    def run(self, options: Options) -> Row:
        """Ignores `only`, since both sides are Stoker."""
        job = self.workload.job(options)
        with process("the sweep") as own:
            trials = own.call(_trials, self.workload, job, self.settings)
        best = next(iter(trials))
        print(f"{self.name}: the best setting is {best}", file=sys.stderr)
        # Afresh, since the best of many noisy trials is likely to have been lucky.
        rounds = self._race([Setting(), best], job, options.rounds)

        ours, theirs = (statistics.median(one.rate for one in side) for side in rounds.values())
        cpu = (statistics.median(one.cpu_seconds * job.rows / one.rows for one in side) for side in rounds.values())
        return Row(
            self.name,
            rate_text(ours),
            f"{best}: {rate_text(theirs)}",
            f"{ours / theirs:.2f}x",
            verdict(f"{_MUST}x", ours / theirs >= _MUST),
            "-",
            " / ".join(f"{seconds:.2f}" for seconds in cpu),
            "-",
            (
                "; ".join(f"{setting} {_spread(side)}" for setting, side in rounds.items())
                + ". Trials: "
                + ", ".join(f"{setting} {rate_text(trials[setting])}" for setting in self.settings),
            ),
        )

    def _race(self, sides: list[Setting], job: Job, rounds: int) -> dict[Setting, list[Epoch]]:
        with contextlib.ExitStack() as stack:
            processes = {side: stack.enter_context(process(str(side))) for side in sides}
            for side, own in processes.items():
                own.call(_open, self.workload, job, side)
                stack.callback(own.call, _close, side)
            timed: dict[Setting, list[Epoch]] = {side: [] for side in sides}
            for number in range(1 + rounds):
                for side in in_turn(sides, number):
                    timed[side].append(processes[side].call(_timed, job, side, _ROUND_SECONDS))
            require_same({str(side): own.call(_digest, self.workload, side) for side, own in processes.items()})
        return {side: all_rounds[1:] for side, all_rounds in timed.items()}


def _spread(rounds: list[Epoch]) -> str:
    return " to ".join(rate_text(pick(one.rate for one in rounds)) for pick in (min, max))


# What follows runs in the process of the sweep, or of one side.

_loaders: dict[Setting, Any] = {}  # kept from call to call, with their workers and what their tuner has learnt


def _open(workload: Throughput, job: Job, setting: Setting) -> None:
    import stoker

    [variant] = workload.subject.variants(job)
    try:
        _loaders[setting] = variant.build().loader(**setting._asdict())
    except stoker.StokerError as error:
        raise BenchmarkError(f"Stoker refuses {setting}: {error}") from error


def _close(setting: Setting) -> None:
    _loaders.pop(setting).close()


def _trials(workload: Throughput, job: Job, settings: tuple[Setting, ...]) -> dict[Setting, float]:
    """Each setting's rate, the fastest first."""
    trial = functools.partial(_timed, job, seconds=_TRIAL_SECONDS)
    with contextlib.ExitStack() as stack:
        rates = {}
        for setting in settings:
            _open(workload, job, setting)
            stack.callback(_close, setting)
            trial(setting)  # starts the workers
            rates[setting] = trial(setting).rate
        # A setting that loses by bad luck would flatter the tuner. Noise only slows, so the better trial counts.
        for setting in sorted(rates, key=rates.__getitem__)[-_FINALISTS:]:
            rates[setting] = max(rates[setting], _timed(job, setting, _ROUND_SECONDS).rate)
    return dict(sorted(rates.items(), key=lambda item: -item[1]))


def _timed(job: Job, setting: Setting, seconds: float) -> Epoch:
    """Whole epochs for at least `seconds`, so that no loader reads ahead while its rival is timed."""
    rows, cpu, start = 0, tree.cpu_seconds(), time.perf_counter()
    while time.perf_counter() - start < seconds:
        with contextlib.closing(iter(_loaders[setting])) as batches:
            for batch in batches:
                rows += rows_in(batch)
                if (elapsed := time.perf_counter() - start) > _PATIENCE * seconds:
                    return Epoch(rows, elapsed, tree.cpu_seconds() - cpu)
        if not rows or rows % job.rows:
            raise BenchmarkError(f"{setting} gave {rows} rows in epochs of {job.rows}.")
    return Epoch(rows, time.perf_counter() - start, tree.cpu_seconds() - cpu)


def _digest(workload: Throughput, setting: Setting) -> Digest:
    loader = _loaders[setting]
    loader.set_epoch(0)  # The same epoch has the same order whatever the setting, shuffled or not.
    return workload.digest(loader, ordered=True)
