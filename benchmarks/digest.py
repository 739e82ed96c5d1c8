"""Sums up an epoch in a few numbers, so that processes can compare their data without exchanging it."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from benchmarks.contract import BenchmarkError


@dataclasses.dataclass(frozen=True)
class Digest:
    rows: int
    batch_size: int
    layout: frozenset[tuple[str, str, tuple[int, ...]]]  # each column's name, type and row shape
    values: int  # a sum of row hashes: blind to order, but not to a repeated row as xor would be
    order: str | None  # None where no order is promised


def digest(batches: Iterable[Any], *, ordered: bool) -> Digest:
    sequence, total, rows, largest = hashlib.sha256(), 0, 0, 0
    layout = set()
    for batch in batches:
        columns = sorted(batch.items()) if isinstance(batch, Mapping) else [("", batch)]
        for name, array in columns:
            if not isinstance(array, np.ndarray) or array.dtype.hasobject:
                raise BenchmarkError(f"Column {name!r} must be a NumPy array of numbers, but is {array!r}.")
            layout.add((name, array.dtype.name, array.shape[1:]))
        # Whole rows are hashed, so that columns which are shuffled apart from each other do not pass.
        table = np.hstack([np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8) for _, array in columns])
        for row in table:
            hashed = hashlib.sha256(row).digest()
            sequence.update(hashed)
            total += int.from_bytes(hashed)
        rows, largest = rows + len(table), max(largest, len(table))
    return Digest(rows, largest, frozenset(layout), total, sequence.hexdigest() if ordered else None)


def require_same(digests: Mapping[str, Digest]) -> None:
    for field in dataclasses.fields(Digest):
        found = [(name, value) for name, one in digests.items() if (value := getattr(one, field.name)) is not None]
        for name, value in found[1:]:
            if value != found[0][1]:
                detail = "" if field.name in ("values", "order") else f": {found[0][1]} and {value}"
                raise BenchmarkError(f"{found[0][0]} and {name} differ in {field.name}{detail}.")
