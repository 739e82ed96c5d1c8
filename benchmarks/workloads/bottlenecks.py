"""Plants twelve bottlenecks. Does the report name each, and does its first advice give the rate that it predicts?

The trainer sleeps through each step, as one that waits for a GPU does. Every run has a fresh process on two cores.
The rate after following the advice is timed here, and not taken from a report.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benchmarks.contract import BenchmarkError, Options, Row
from benchmarks.process import process
from benchmarks.report import verdict
from benchmarks.slow_server import served
from benchmarks.user import planted as user

if TYPE_CHECKING:
    from stoker.diagnose.findings import Advice
    from stoker.diagnose.report import Report

_SECONDS, _CORES, _BATCH = 6.0, 2, 16
_TOLERANCE, _LEAST_NEAR = 0.25, 10
_MOST_ROUNDS = 3
_LINK_BYTES_PER_SECOND = 50e6


class Given(NamedTuple):
    """What a case builds its loader from. With `advice`, it follows that."""

    stoker: Any
    advice: Advice | None
    url: str
    folder: str


class Storage(NamedTuple):
    records: int
    record_bytes: int
    latency: float
    bytes_per_second: float


@dataclasses.dataclass(frozen=True)
class Case:
    build: Callable[[Given], Any]
    step_seconds: float
    culprit: str = ""  # part of the name of the stage that is to blame. A healthy pipeline has none.
    kind: str = ""  # of the advice that `build` can follow
    cores: int = _CORES
    storage: Storage | None = None
    keeps_copy: bool = False  # its advice is for later epochs

    @property
    def name(self) -> str:
        return self.build.__name__.strip("_").replace("_", " ")


def _generator(given: Given) -> Any:
    stoker = given.stoker
    rows = stoker.range(user.ENDLESS).map(user.decode) if given.advice else stoker.from_generator(user.samples)
    return rows.batch(_BATCH).loader()


def _call_for_each_row(given: Given) -> Any:
    rows = given.stoker.from_arrays(np.random.default_rng(0).random((1 << 17, 16), np.float32)).repeat()
    return (rows.batch(4096).map(user.standardise) if given.advice else rows.map(user.standardise).batch(4096)).loader()


def _same_work_each_epoch(given: Given) -> Any:
    rows = given.stoker.range(1024)
    rows = rows.map(user.decode).cache().shuffle() if given.advice else rows.shuffle().map(user.decode)
    return rows.random_map(user.augment).batch(_BATCH).loader()


def _late_filter(given: Given) -> Any:
    rows = given.stoker.range(1 << 24)
    rows = (
        rows.filter(user.is_wanted).map(user.decode) if given.advice else rows.map(user.decode).filter(user.is_wanted)
    )
    return rows.batch(_BATCH).loader()


def _remote(given: Given) -> Any:
    return given.stoker.read_tfrecord(given.url, parse=False, local_cache=given.folder if given.advice else None)


def _storage_latency(given: Given) -> Any:
    warnings.filterwarnings("ignore", "A full shuffle")  # Stoker sees this one coming.
    return _remote(given).shuffle().batch(_BATCH).loader()


def _storage_bandwidth(given: Given) -> Any:
    return _remote(given).batch(_BATCH).loader()


def _one_core(given: Given) -> Any:
    return given.stoker.range(user.ENDLESS).random_map(user.warp).batch(_BATCH).loader()


def _tight_budget(given: Given) -> Any:
    memory = given.advice.code.split('"')[1] if given.advice else "60MB"
    return given.stoker.range(user.ENDLESS).map(user.decode).batch(_BATCH).loader(memory=memory)


def _slow_device_copy(given: Given) -> Any:
    """No GPU is needed: each copy to the CPU is held up, as by one slow link."""
    from stoker.devices.pytorch import TorchDevice

    put, link = TorchDevice.put, threading.Lock()

    def slowly(device: Any, arrays: Any) -> Any:
        with link:
            time.sleep(sum(array.nbytes for array in arrays) / _LINK_BYTES_PER_SECOND)
        return put(device, arrays)

    TorchDevice.put = slowly
    batches = given.stoker.from_arrays(np.ones((1024, 1 << 14), np.float32)).repeat().batch(_BATCH)
    if given.advice:
        batches = batches.map(user.to_float16).map(user.to_float32, device_ok=True)
    return batches.to_device("cpu").loader()


def _too_few_workers(given: Given) -> Any:
    return given.stoker.range(user.ENDLESS).map(user.download).batch(_BATCH).loader(workers=None if given.advice else 2)


def _unpicklable_function(given: Given) -> Any:
    return given.stoker.range(user.ENDLESS).map(user.look_up if given.advice else user.LookUp()).batch(_BATCH).loader()


def _inline_map(given: Given) -> Any:
    executor = None if given.advice else "inline"
    return given.stoker.range(user.ENDLESS).map(user.decode, executor=executor).batch(_BATCH).loader()


def _map_that_computes(given: Given) -> Any:
    return given.stoker.range(user.ENDLESS).map(user.decode).batch(_BATCH).loader()


def _map_that_waits(given: Given) -> Any:
    return given.stoker.range(user.ENDLESS).map(user.download).batch(_BATCH).loader()


def _arrays(given: Given) -> Any:
    return given.stoker.from_arrays(np.ones((1 << 16, 377))).shuffle().batch(1024).loader()


PLANTED = (
    Case(_generator, 0.005, "from_generator(samples)", "generator"),
    Case(_call_for_each_row, 0.003, "standardise", "vectorize"),
    Case(_same_work_each_epoch, 0.004, "decode", "cache", keeps_copy=True),
    Case(_late_filter, 0.005, "decode", "filter"),
    Case(
        _storage_latency, 0.005, "read_tfrecord", "latency", storage=Storage(768, 50_000, 0.002, 2e9), keeps_copy=True
    ),
    Case(
        _storage_bandwidth, 0.005, "read_tfrecord", "bandwidth", storage=Storage(1536, 50_000, 0, 30e6), keeps_copy=True
    ),
    Case(_one_core, 0.020, "warp", "cores", cores=1),
    Case(_tight_budget, 0.005, "decode", "memory"),
    Case(_slow_device_copy, 0.004, "device copy", "device"),
    Case(_too_few_workers, 0.008, "download", "workers"),
    Case(_unpicklable_function, 0.005, "LookUp", "processes"),
    Case(_inline_map, 0.010, "decode", "inline"),
)
HEALTHY = (
    Case(_map_that_computes, 0.025),
    Case(_map_that_waits, 0.010),
    Case(_arrays, 0.005),
    Case(_generator, 0.050),
)


def _loader(case: Case, advice: Advice | None, url: str, folder: str) -> Any:
    cores = int(re.findall(r"(\d+) cores", advice.text)[0]) if advice and case.kind == "cores" else case.cores
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.environ["STOKER_CACHE_DIR"] = os.path.join(folder, "indexes")
    import stoker

    return case.build(Given(stoker, advice, url, folder))


def _train(loader: Iterable[Any], step_seconds: float, seconds: float) -> float:
    """Returns the rate of the second half, by when the tuner has settled."""
    arrivals: list[float] = []
    for _ in itertools.chain.from_iterable(itertools.repeat(loader)):
        arrivals.append(time.perf_counter())
        if arrivals[-1] - arrivals[0] > seconds and len(arrivals) > 4:
            break
        time.sleep(step_seconds)
    late = arrivals[len(arrivals) // 2 :]
    return (len(late) - 1) / (late[-1] - late[0])


def _diagnosed(case: Case, url: str, folder: str, seconds: float) -> Report:
    with _loader(case, None, url, folder) as loader:
        _train(loader, case.step_seconds, seconds)
        return loader.report()


def _followed(case: Case, advice: Advice, url: str, folder: str, seconds: float) -> float:
    with _loader(case, advice, url, folder) as loader:
        for _ in loader if case.keeps_copy else ():
            pass
        return _train(loader, case.step_seconds, seconds)


def _write(path: Path, storage: Storage) -> None:
    import stoker

    rng = np.random.default_rng(0)
    stoker.write_tfrecord((rng.bytes(storage.record_bytes) for _ in range(storage.records)), path)


@contextlib.contextmanager
def _url(storage: Storage | None, folder: str) -> Iterator[str]:
    if storage is None:
        yield ""
        return
    _write(path := Path(folder, "data.tfrecord"), storage)
    with served(path, storage.latency, storage.bytes_per_second) as url:
        yield url


class Outcome(NamedTuple):
    report: Report
    reached: float | None  # the rate after following its first advice, if that was the kind expected

    @property
    def error(self) -> float:
        return abs(self.reached / self.report.advice[0].predicted_rate - 1) if self.reached else float("inf")


def try_out(case: Case, seconds: float) -> Outcome:
    with tempfile.TemporaryDirectory() as folder, _url(case.storage, folder) as url:
        with process(case.name) as fresh:
            report = fresh.call(_diagnosed, case, url, folder, seconds)
        if not report.advice or report.advice[0].kind != case.kind:
            return Outcome(report, None)
        with process(case.name) as fresh:
            return Outcome(report, fresh.call(_followed, case, report.advice[0], url, folder, seconds))


def _is_named(case: Case, report: Report) -> bool:
    return report.bottleneck is not None and case.culprit in report.bottleneck.name


def _note(case: Case, outcome: Outcome) -> str:
    report = outcome.report
    note = f"{case.name}: {report.rate:.0f} batches/s, waited {report.wait_fraction:.0%}"
    if report.bottleneck:
        note += f", blamed `{report.bottleneck.name}`"
    if report.advice:
        note += f", advised `{report.advice[0].kind}` for {report.advice[0].predicted_rate:.0f}/s"
    return note + (f", got {outcome.reached:.0f}/s ({outcome.error:.0%} off)" if outcome.reached else "")


class Bottlenecks:
    name = "bottlenecks"

    def run(self, options: Options) -> Row:
        """`scale` sets the length of a run. A case is named, or is healthy, only if it is so in every round."""
        if len(os.sched_getaffinity(0)) < _CORES:
            raise BenchmarkError(f"It needs {_CORES} cores.")
        rounds: dict[Case, list[Outcome]] = {case: [] for case in (*PLANTED, *HEALTHY)}
        for _, case in itertools.product(range(min(options.rounds, _MOST_ROUNDS)), rounds):
            rounds[case].append(try_out(case, _SECONDS * options.scale))
            print(f"{self.name}: {_note(case, rounds[case][-1])}", file=sys.stderr)
        middles = {case: sorted(runs, key=lambda run: run.error)[len(runs) // 2] for case, runs in rounds.items()}
        named = sum(all(_is_named(case, run.report) for run in rounds[case]) for case in PLANTED)
        near = sum(middles[case].error <= _TOLERANCE for case in PLANTED)
        quiet = sum(
            all(run.report.input_bound is False and not run.report.advice for run in rounds[c]) for c in HEALTHY
        )
        met = named == len(PLANTED) and near >= _LEAST_NEAR and quiet == len(HEALTHY)
        return Row(
            self.name,
            f"names {named} of {len(PLANTED)}; {near} within {_TOLERANCE:.0%} of the predicted rate (median "
            f"{statistics.median(middles[case].error for case in PLANTED):.0%} off); "
            f"no advice for {quiet} of {len(HEALTHY)} healthy",
            "-",
            "-",
            verdict(f"names all, {_LEAST_NEAR} within {_TOLERANCE:.0%}", met),
            "-",
            "-",
            "-",
            tuple(_note(case, outcome) for case, outcome in middles.items()),
        )


BOTTLENECKS = Bottlenecks()
