"""A script that reads one epoch inside a memory budget. It pauses before and after, to be measured from outside."""

from __future__ import annotations

import json
import sys
import time
from typing import Any

import numpy as np


def halve(row: dict[str, Any]) -> dict[str, Any]:
    return {"feats": (row["feats"] * 0.5).astype(np.float32)}


def checksum(batch: dict[str, Any]) -> int:
    """Adds up over batches in any order, and needs no memory to speak of."""
    return int(batch["feats"].view(np.uint32).sum(dtype=np.uint64))


def _pause(message: Any) -> None:
    print(json.dumps(message), flush=True)
    sys.stdin.readline()


def main(folder: str, width: int, buffer_size: int | None, batch_size: int, memory: str) -> None:
    import stoker

    _pause("idle")
    rows, total, start = 0, 0, time.perf_counter()
    records = stoker.read_tfrecord(folder, {"feats": stoker.Raw("float64", (width,))})
    with records.shuffle(buffer_size).map(halve).batch(batch_size).loader(memory=memory) as loader:
        for batch in loader:
            rows, total = rows + len(batch["feats"]), total + checksum(batch)
        _pause([rows, total, time.perf_counter() - start])


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
