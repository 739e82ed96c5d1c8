"""Where each sample of a plain archive starts, kept in the same form as the index of a TFRecord file."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.errors import PipelineError
from stoker.formats.tfrecord.framing import OFFSET, SIZE
from stoker.formats.tfrecord.index import RecordIndex
from stoker.formats.webdataset import samples
from stoker.runtime.chunk import SPLIT
from stoker.runtime.ragged import Array
from stoker.storage.files import Files, Version

_READ_WHOLE_BYTES = 64 << 10


class SampleIndex(RecordIndex):
    magic = b"STOKERTX"

    def _starts(self, number: int, check: Callable[[], None]) -> Array:
        if method := samples.compression_of(self._files, number):
            raise PipelineError(
                f"Random access needs plain archives, but {self._files.paths[number]} is compressed with "
                f"{method}. Decompress it, pass buffer_size= to shuffle(), or cache() first."
            )
        return np.fromiter((sample.start for sample in samples.samples(self._files, number, 0, check)), np.int64)

    def spans(self, tags: Array) -> list[tuple[int, int, int]]:
        """Turns positions into source ids, in place, and gives the file, the offset and the size of each."""
        spans = self.locate(tags).spans
        return list(zip(tags[:, SPLIT].tolist(), spans[:, OFFSET].tolist(), spans[:, SIZE].tolist(), strict=True))

    def sample(self, number: int, start: int, size: int, check: Callable[[], None]) -> samples.Sample:
        """Reads its headers again, which also shows whether the index still fits the file."""
        total = self._files.versions[number].size
        window = samples.Window(self._files, number, check, (size if size < _READ_WHOLE_BYTES else 0) + 2048)
        sample = next(samples.group(window.read, number, start, total), None)
        if sample is None or (total if sample.end == samples.END else sample.end) != start + size:
            raise self.discard(number)
        return sample


class Archives(Files):
    """The files with their index, once it is needed. Datasets made from one source share it."""

    options_decide_rows = False

    def __init__(self, paths: Sequence[str], versions: Sequence[Version], folder: str | None) -> None:
        super().__init__(paths, versions)
        self._folder = folder
        self._index: SampleIndex | None = None
        self._lock = threading.Lock()

    def options(self) -> tuple[Any, ...]:
        return (self._folder,)

    def index(self, check: Callable[[], None] = lambda: None) -> SampleIndex:
        if self._index is None:
            with self._lock:
                self._index = self._index or SampleIndex(self, self._folder, check)
        return self._index
