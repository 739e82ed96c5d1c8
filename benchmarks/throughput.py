"""Races contenders over whole epochs: choose each one's settings, warm up, time interleaved rounds, compare data."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
import sys
from collections.abc import Callable, Iterator

from benchmarks import epochs, tree
from benchmarks.contract import BenchmarkError, Contender, Data, Job, Options, Row, in_turn
from benchmarks.digest import Digest, digest, require_same
from benchmarks.epochs import Epoch
from benchmarks.process import Process, process
from benchmarks.report import rate_text, verdict

_SAMPLE_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Score:
    contender: Contender
    variant: str
    epochs: list[Epoch]
    peak_bytes: int

    @property
    def rate(self) -> float:
        return statistics.median(epoch.rate for epoch in self.epochs)

    @property
    def cpu_seconds(self) -> float:
        return statistics.median(epoch.cpu_seconds for epoch in self.epochs)


@dataclasses.dataclass(frozen=True)
class Throughput:
    """A workload that is scored in rows a second. `must` and `goal` are ratios to the best peer."""

    name: str
    rows: int
    batch_size: int
    contenders: tuple[Contender, ...]
    must: float | None = None
    goal: float | None = None
    files: Data | None = None
    digest: Callable[..., Digest] = digest  # what must be the same for every contender
    trial_rows: int | None = None  # for slow rows: a trial is a whole epoch of this many, not the first second of one

    def run(self, options: Options) -> Row:
        return self.row(self.measure(options))

    @property
    def subject(self) -> Contender:
        return next(contender for contender in self.contenders if contender.role == "subject")

    def job(self, options: Options) -> Job:
        rows = options.scaled(self.rows)
        return Job(rows, self.batch_size, self.files.ready(options.data, rows) if self.files else [])

    @contextlib.contextmanager
    def served(self, job: Job) -> Iterator[Job]:
        """The job, for as long as whatever serves its files is up."""
        yield job

    def choose(self, contender: Contender, job: Job) -> str:
        """The name of the contender's fastest variant."""
        # In a process that then ends, so that the variants that lose do not count towards peak memory.
        with process(contender.name) as trials:
            if self.trial_rows:
                short = dataclasses.replace(job, rows=min(job.rows, self.trial_rows))
                chosen = trials.call(epochs.fastest, contender, short, math.inf)
            else:
                chosen = trials.call(epochs.fastest, contender, job)
        print(f"{self.name}: {contender.name} runs with {chosen}", file=sys.stderr)
        return chosen

    def measure(self, options: Options) -> list[Score]:
        with self.served(self.job(options)) as job:
            return self.race(job, options)

    def race(self, job: Job, options: Options) -> list[Score]:
        entered = options.entered(self.contenders)
        chosen = {c: self.choose(c, job) for c in entered}
        with contextlib.ExitStack() as stack:
            processes = {c: stack.enter_context(process(c.name)) for c in entered}
            for c in entered:
                processes[c].call(epochs.enter, c, job, chosen[c])
                stack.callback(processes[c].call, epochs.leave, c)
            warm_peaks = {c: warm_up(processes[c], c, job) for c in entered}
            timed: dict[Contender, list[Epoch]] = {c: [] for c in entered}
            for number in range(1, 1 + options.rounds):
                for c in in_turn(entered, number):
                    timed[c].append(whole_epoch(processes[c], c, job))
            scores = [Score(c, chosen[c], timed[c], max(warm_peaks[c], _peak(processes[c].pid))) for c in entered]
            # Last, since hashing takes memory, and a slow consumer fills every prefetch buffer.
            require_same({c.name: processes[c].call(epochs.digested, c, self.digest) for c in entered})
        return scores

    def row(self, scores: list[Score]) -> Row:
        ours = next((score for score in scores if score.contender.role == "subject"), None)
        peers = sorted((score for score in scores if score.contender.role == "peer"), key=lambda score: -score.rate)
        limits = [score for score in scores if score.contender.role == "limit"]
        ratio = ours.rate / peers[0].rate if ours and peers else None
        pair = [ours, peers[0] if peers else None]

        def target(factor: float) -> str:
            return verdict(f"{factor:g}x", None if ratio is None else ratio >= factor)

        return Row(
            self.name,
            rate_text(ours.rate) if ours else "-",
            "; ".join(
                [f"{score.contender.name} {rate_text(score.rate)}" for score in peers]
                + [f"limit: {score.contender.name} {rate_text(score.rate)}" for score in limits]
            )
            or "-",
            "-" if ratio is None else f"{ratio:.2f}x",
            target(self.must) if self.must else "-",
            target(self.goal) if self.goal else "-",
            " / ".join(f"{score.cpu_seconds:.2f}" if score else "-" for score in pair),
            " / ".join(f"{score.peak_bytes / 1e6:.0f}" if score else "-" for score in pair),
            ("; ".join(_note(score) for score in scores),),
        )


def whole_epoch(own: Process, contender: Contender, job: Job) -> Epoch:
    epoch = own.call(epochs.timed, contender, job)
    if epoch.rows != job.rows:
        raise BenchmarkError(f"{contender.name} gave {epoch.rows} rows of {job.rows}.")
    return epoch


def warm_up(own: Process, contender: Contender, job: Job) -> int:
    """Returns the peak memory. Only sampling sees workers that end with the epoch, and it would slow a timed one."""
    with tree.PeakMemory(own.pid, tree.proportional_bytes, _SAMPLE_SECONDS) as peak:
        whole_epoch(own, contender, job)
    return peak.bytes


def _peak(pid: int) -> int:
    """The process's own peak, or what it now holds with its workers if that is more."""
    return max(tree.high_water_bytes(pid), sum(map(tree.proportional_bytes, tree.members(pid))))


def _note(score: Score) -> str:
    rates = [epoch.rate for epoch in score.epochs]
    return f"{score.contender.name} ({score.variant}) {rate_text(min(rates))} to {rate_text(max(rates))}"
