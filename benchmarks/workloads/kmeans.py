"""The files of `records` into 500 clusters, against scikit-learn on float32 batches that are already in memory."""

from __future__ import annotations

import dataclasses
import os
import statistics
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contract import Contender, Job, Options, Row, Variant
from benchmarks.digest import Digest, digest
from benchmarks.process import process
from benchmarks.report import verdict
from benchmarks.throughput import Throughput
from benchmarks.workloads.records import FILES, RECORDS, WIDTH

CLUSTERS = 500
_SEEDS = range(5)
_BARE = {"init": "random", "reassignment_ratio": 0}


@dataclasses.dataclass(frozen=True)
class _Fitted:
    """An epoch's one element. It stands for the rows that the model says it has been moved by."""

    rows: int
    centres: np.ndarray

    def __len__(self) -> int:
        return self.rows


def _batches(job: Job) -> Any:
    import stoker

    return stoker.read_tfrecord(job.paths, {"feats": stoker.Raw("float64", (WIDTH,))}).batch(job.batch_size)


def _stoker(job: Job) -> list[Variant]:
    from stoker.cluster import KMeans
    from stoker.cluster.search import best_screen

    def build() -> Iterator[_Fitted]:
        model = KMeans(CLUSTERS).fit(_batches(job))
        # A reseeded centre counts its row a second time.
        yield _Fitted(min(int(model.counts_.sum()), job.rows), model.cluster_centers_)

    return [Variant(f"no settings, {best_screen()} screen", build)]


def _sklearn(start: dict[str, Any], job: Job) -> list[Variant]:
    from sklearn import config_context
    from sklearn.cluster import MiniBatchKMeans
    from threadpoolctl import threadpool_limits

    batches = [batch["feats"].astype(np.float32) for batch in _batches(job)]

    def build(threads: int) -> Iterator[_Fitted]:
        os.environ["OMP_NUM_THREADS"] = str(threads)  # Without it, scikit-learn keeps to one thread a physical core.
        model = MiniBatchKMeans(CLUSTERS, batch_size=job.batch_size, compute_labels=False, random_state=0, **start)
        with threadpool_limits(threads), config_context(assume_finite=True, skip_parameter_validation=True):
            for batch in batches:
                model.partial_fit(batch)
        yield _Fitted(sum(map(len, batches)), model.cluster_centers_)

    cores = len(os.sched_getaffinity(0))
    return [
        Variant(f"float32 partial_fit in memory, threads={threads}", partial(build, threads))
        for threads in sorted({cores, max(cores // 2, 1)})
    ]


def _outline(epoch: Iterable[_Fitted], ordered: bool) -> Digest:
    """The centres differ by design, so this says only that all are there. `_inertia_ratios` judges them."""
    return digest([np.isfinite(fitted.centres) for fitted in epoch], ordered=ordered)


def _inertia_ratios(options: Options) -> dict[str, float]:
    """Held-out inertia, Stoker's over that of MiniBatchKMeans.fit, each the mean over several seeds."""
    from sklearn.cluster import MiniBatchKMeans
    from sklearn.datasets import load_digits, make_blobs
    from sklearn.model_selection import train_test_split

    from stoker.cluster import KMeans

    rows = max(options.scaled(40_000), 4 * CLUSTERS)
    problems = {
        "blobs": (make_blobs(rows, WIDTH, centers=CLUSTERS, random_state=0)[0], CLUSTERS),
        "digits": (load_digits().data, 10),
        "noise like `records`": (np.random.default_rng(0).standard_normal((rows, WIDTH)), CLUSTERS),
    }
    ratios = {}
    for name, (data, clusters) in problems.items():
        train, test = train_test_split(data, random_state=0)
        ours, theirs = (
            statistics.mean(
                kind(clusters, random_state=seed).fit(train).score(test) for seed in _SEEDS[: options.rounds]
            )
            for kind in (KMeans, MiniBatchKMeans)
        )
        ratios[name] = ours / theirs
    return ratios


RACE = Throughput(
    "kmeans",
    rows=RECORDS.rows,
    batch_size=RECORDS.batch_size,
    contenders=(
        Contender("Stoker", _stoker, "subject"),
        Contender("scikit-learn", partial(_sklearn, {})),
        Contender("scikit-learn, random start and no reassignment", partial(_sklearn, _BARE)),
    ),
    goal=3.5,
    files=FILES,
    digest=_outline,
)


class Clustering:
    name = RACE.name

    def run(self, options: Options) -> Row:
        has_bfloat16 = {"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split())
        row = dataclasses.replace(RACE, must=1.8 if has_bfloat16 else 1.25).run(options)
        if options.only:
            return row
        with process("scikit-learn") as both:
            ratios = both.call(_inertia_ratios, options)
        note = (
            "Stoker's epoch includes k-means++. Held-out inertia over that of `MiniBatchKMeans.fit`: "
            f"{', '.join(f'{name} {ratio:.3f}' for name, ratio in ratios.items())}; "
            f"{verdict('at most 1.01', max(ratios.values()) <= 1.01)}"
        )
        return dataclasses.replace(row, notes=(*row.notes, note))


KMEANS = Clustering()
