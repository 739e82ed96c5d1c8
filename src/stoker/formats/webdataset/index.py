"""Where each sample of a plain archive starts, kept in the same form as the index of a TFRecord file."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stoker.errors import PipelineError
from stoker.formats.indexed_files import IndexedFiles
from stoker.formats.tfrecord.framing import OFFSET, SIZE
from stoker.formats.tfrecord.index import RecordIndex
from stoker.formats.webdataset import samples
from stoker.runtime.chunk import SPLIT
from stoker.runtime.ragged import Array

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


class Archives(IndexedFiles[SampleIndex]):
    kind = SampleIndex
