"""Two corpora of token arrays in memory, each shuffled, then mixed, packed and batched. A row is a packed one."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from benchmarks.contract import BenchmarkError, Contender, Job, Variant
from benchmarks.digest import Digest
from benchmarks.throughput import Throughput

_LENGTH = 2048
_VOCABULARY = 50_000
# The corpora's sizes are in the ratio of the weights, so that a mix ends with both used up.
_WEIGHTS = (3, 1)
_MEDIAN_LENGTHS = (400, 900)
_FIELDS = ("tokens", "segment_ids", "positions")


@functools.cache
def _corpora(rows: int) -> list[list[Any]]:
    """Documents that fill `rows` rows. None is longer than a row, since first-fit packing cannot split one."""
    rng, total = np.random.default_rng(0), rows * _LENGTH
    medians = np.repeat(_MEDIAN_LENGTHS, _WEIGHTS)
    blocks = rng.lognormal(np.log(medians), 0.9, (2 * rows, len(medians))).clip(8, _LENGTH).astype(np.int64)
    blocks = blocks[blocks.sum(axis=1).cumsum() <= total - len(medians)]
    blocks = np.vstack([blocks, np.full(len(medians), (total - blocks.sum()) // len(medians))])
    return [
        [rng.integers(1, _VOCABULARY, length, np.int32) for length in lengths.flat]
        for lengths in np.hsplit(blocks, np.cumsum(_WEIGHTS)[:-1])
    ]


def _stoker(job: Job) -> list[Variant]:
    import stoker

    corpora = _corpora(job.rows)

    def build() -> Iterable[Any]:
        shuffled = [stoker.from_sequence(corpus).shuffle(seed=seed) for seed, corpus in enumerate(corpora)]
        return stoker.mix(shuffled, _WEIGHTS).pack(_LENGTH).batch(job.batch_size)

    return [Variant("no settings", build, ordered=False)]


def _stack(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _grain(job: Job) -> list[Variant]:
    import grain

    corpora = [[{"tokens": document} for document in corpus] for corpus in _corpora(job.rows)]

    def build(packer: Any, threads: int, collate: Any, prefetch: bool) -> Iterable[Any]:
        shuffled = [grain.MapDataset.source(corpus).shuffle(seed) for seed, corpus in enumerate(corpora)]
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=64 * threads)
        documents = grain.MapDataset.mix(shuffled, _WEIGHTS).to_iter_dataset(options)
        batches = packer(documents, length_struct={"tokens": _LENGTH}).batch(job.batch_size, batch_fn=collate)
        return grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=4) if prefetch else batches

    packers = [("concat then split", grain.experimental.ConcatThenSplitIterDataset, False)]
    for bins in (32, 128):
        first_fit = functools.partial(
            grain.experimental.FirstFitPackIterDataset, num_packing_bins=bins, shuffle_bins=False
        )
        packers.append((f"first fit in {bins} bins", first_fit, True))
    return [
        Variant(f"{name}, {how}", functools.partial(build, packer, *settings), ordered=False, pads=pads)
        for name, packer, pads in packers
        for how, settings in (
            ("no threads", (0, None, False)),
            ("no threads, np.array collate", (0, _stack, False)),
            ("a prefetch thread, np.array collate", (0, _stack, True)),
            ("2 read threads, np.array collate", (2, _stack, False)),
        )
    ]


def _digest(batches: Iterable[Mapping[str, Any]], *, ordered: bool) -> Digest:
    """Rows differ with the order, so this counts each token, and checks that segments and positions fit together."""
    counts, largest, layout = np.zeros(_VOCABULARY, np.int64), 0, set()
    places = np.arange(_LENGTH)
    for batch in batches:
        columns = {name.removeprefix("tokens_"): array for name, array in batch.items()}
        tokens, segments, positions = (columns[name] for name in _FIELDS)
        real = tokens != 0
        starts = real & (positions == 0)
        if not np.array_equal(segments, starts.cumsum(axis=1) * real):
            raise BenchmarkError("Segment ids must count from 1 in each row, and be 0 for padding.")
        if not np.array_equal(positions, (places - np.maximum.accumulate(starts * places, axis=1)) * real):
            raise BenchmarkError("Positions must count from 0 in each segment.")
        counts += np.bincount(tokens[real], minlength=_VOCABULARY)
        layout |= {(name, array.dtype.name, array.shape[1:]) for name, array in columns.items()}
        largest = max(largest, len(tokens))
    return Digest(int(counts.sum()), largest, frozenset(layout), int.from_bytes(hashlib.sha256(counts).digest()), None)


TOKENS = Throughput(
    "tokens",
    rows=16_384,
    batch_size=32,
    contenders=(Contender("Stoker", _stoker, "subject"), Contender("Grain", _grain)),
    must=2,
    digest=_digest,
)
