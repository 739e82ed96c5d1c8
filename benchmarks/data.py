"""Writes a workload's files once, with TensorFlow's protobufs and writer, so that Stoker reads another's output."""

from __future__ import annotations

import dataclasses
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.process import process

SHARDS = 4


@dataclasses.dataclass(frozen=True)
class Files:
    """`records` yields serialised records without end. Files are known by `name`: change it when they change."""

    name: str
    records: Callable[[np.random.Generator], Iterator[bytes]]

    def ready(self, root: Path, rows: int) -> list[str]:
        """The paths of the shards, written if need be, and in the page cache."""
        folder = root / f"{self.name}-{rows}"
        if not folder.exists():
            print(f"writing {folder}", file=sys.stderr)
            root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root) as scratch, process("the writer") as writer:
                draft = Path(scratch, "draft")
                writer.call(self._write, draft, rows)
                draft.rename(folder)
        paths = sorted(map(str, folder.glob("*.tfrecord")))
        for path in paths:
            with open(path, "rb") as file:
                os.fsync(file.fileno())  # Otherwise the kernel writes new files out during the rounds.
                while file.read(1 << 20):
                    pass
        return paths

    def _write(self, folder: Path, rows: int) -> None:
        import tensorflow as tf

        folder.mkdir()
        records = self.records(np.random.default_rng(0))
        for shard in range(SHARDS):
            with tf.io.TFRecordWriter(str(folder / f"part-{shard}.tfrecord")) as writer:
                for record in itertools.islice(records, len(range(shard, rows, SHARDS))):
                    writer.write(record)


def new_example() -> Any:
    import tensorflow as tf

    return tf.train.Example()
