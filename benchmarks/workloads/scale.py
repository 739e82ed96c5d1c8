"""Stoker alone on each workload, at its own size and at ten times that. Time may grow in proportion, memory not."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import statistics
from pathlib import Path

from benchmarks import epochs, tree
from benchmarks.contract import Job, Options, Row, in_turn
from benchmarks.data import written
from benchmarks.process import process
from benchmarks.report import rate_text, verdict
from benchmarks.throughput import Throughput, warm_up, whole_epoch
from benchmarks.workloads import clicks, images, kmeans, meshes, parquet, records, remote, tiny, tokens, wide

FACTOR = 10
_MOST_TIME = 1.25 * FACTOR
_MOST_MEMORY = 1.25  # times the small side's peak
_ENOUGH_SECONDS = 15  # of timed epochs, after which no further round starts


def _multiply(draft: Path, folder: Path) -> None:
    """Record files grow, since several of them end to end are one. Other files grow in number, as links."""
    paths = [*filter(Path.is_file, folder.rglob("*"))]
    numbered = 1 + max((int(path.stem) for path in paths if path.stem.isdigit()), default=0)
    for path in paths:
        target = draft / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        for copy in range(FACTOR):
            if path.suffix == ".tfrecord":
                with path.open("rb") as source, target.open("ab") as grown:
                    shutil.copyfileobj(source, grown, 1 << 20)
            elif path.stem.isdigit():  # A user's function finds these by their numbers.
                os.link(path, target.with_stem(f"{int(path.stem) + copy * numbered:0{len(path.stem)}}"))
            else:
                os.link(path, target.with_name(f"{copy}-{path.name}"))


def _enlarged(workload: Throughput, job: Job, root: Path) -> Job:
    rows = job.rows * FACTOR
    if not workload.files:
        return Job(rows, job.batch_size, [])
    # The peers' writers would take ten minutes over this. They find their folder made, and leave it.
    name = Path(job.paths[0]).relative_to(root).parts[0]
    written(root / "repeated" / f"{name.removesuffix(str(job.rows))}{rows}", _multiply, root / name)
    return Job(rows, job.batch_size, workload.files.ready(root / "repeated", rows))


class _Side:
    """One size, in a process of its own."""

    def __init__(self, stack: contextlib.ExitStack, workload: Throughput, job: Job) -> None:
        self._subject, self._job = workload.subject, stack.enter_context(workload.served(job))
        self._own = stack.enter_context(process(self._subject.name))
        self._own.call(epochs.enter, self._subject, self._job)
        self.idle_bytes = tree.proportional_bytes(self._own.pid)  # with the data of a source in memory
        self.peak_bytes = warm_up(self._own, self._subject, self._job)
        self.timed: list[epochs.Epoch] = []

    def time(self) -> None:
        self.timed.append(whole_epoch(self._own, self._subject, self._job))

    def median(self, field: str) -> float:
        return statistics.median(getattr(epoch, field) for epoch in self.timed)


@dataclasses.dataclass(frozen=True)
class Scale:
    workload: Throughput

    @property
    def name(self) -> str:
        return f"scale-{self.workload.name}"

    def run(self, options: Options) -> Row:
        job = self.workload.job(options)
        with contextlib.ExitStack() as stack:
            jobs = job, _enlarged(self.workload, job, options.data)
            small, large = sides = [_Side(stack, self.workload, one) for one in jobs]
            for number in range(options.rounds):
                for side in in_turn(sides, number):
                    side.time()
                if sum(epoch.seconds for epoch in large.timed) > _ENOUGH_SECONDS:
                    break
        time = large.median("seconds") / small.median("seconds")
        large_peak = large.peak_bytes - (large.idle_bytes - small.idle_bytes)
        memory = large_peak / small.peak_bytes
        return Row(
            self.name,
            rate_text(large.median("rate")),
            f"at a tenth of the size: {rate_text(small.median('rate'))}",
            f"time {time:.1f}x, memory {memory:.2f}x",
            verdict(f"{_MOST_TIME:g}x, {_MOST_MEMORY:g}x", time <= _MOST_TIME and memory <= _MOST_MEMORY),
            "-",
            f"{large.median('cpu_seconds'):.2f} / {small.median('cpu_seconds'):.2f}",
            f"{large_peak / 1e6:.0f} / {small.peak_bytes / 1e6:.0f}",
            (f"rounds: {len(large.timed)}",) if len(large.timed) < options.rounds else (),
        )


SCALES = tuple(
    map(
        Scale,
        (
            *(records.RECORDS, records.SHUFFLED, clicks.CLICKS, wide.WIDE, tiny.TINY, tokens.TOKENS),
            *(meshes.OWN, meshes.READ_FILES, images.IMAGES, kmeans.RACE, remote.NEAR, parquet.PARQUET),
        ),
    )
)
