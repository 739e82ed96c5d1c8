"""Builds, keeps and loads the offsets of each file's records.

An index file is `_HEADER`, then pages of offsets, or none if every record takes `stride` bytes. Each page
has its own checksum, so that a rank need read only the pages of its own records.
A stretch of damage is one entry, whose read reports it.
"""

from __future__ import annotations

import contextlib
import os
import struct
import threading
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker import _native
from stoker.errors import PipelineError, StorageError
from stoker.formats.tfrecord.files import RecordFiles
from stoker.formats.tfrecord.framing import OFFSET, Spans, open_frames
from stoker.runtime.ragged import Array
from stoker.storage.atomic import replacing
from stoker.storage.cache_folder import cache_folder
from stoker.storage.files import Files

MAGIC = b"STOKERIX"
VERSION = 1
# Magic, version, CRC-32 of the pages, count, stride, the data's stamp (four words), CRC32C of all that.
_HEADER = struct.Struct("<8sIIqq4QI4x")
_PAGE_RECORDS = _native.PAGE_RECORDS
_PAGE_WORDS = _PAGE_RECORDS + 2
# Offsets beyond this many bytes stay in their index files, and are read as they are needed.
IN_MEMORY_BYTES = 16 << 20


class _Entry(NamedTuple):
    """The arguments of `_native.Index` for one file."""

    records: int
    size: int
    stride: int = 0
    offsets: bytes | None = None
    stored: tuple[bytes, int, int] | None = None
    stored_at: int = _HEADER.size


def serialised(offsets: Array, stamp: tuple[int, ...], magic: bytes = MAGIC) -> tuple[_Entry, bytes]:
    """The index of a file whose records start at these offsets, the last of which is its size."""
    sizes = np.diff(offsets)
    stride = int(sizes[0]) if (sizes == sizes[0]).all() else 0
    body = b"" if stride else _pages(offsets)
    fields = (magic, VERSION, zlib.crc32(body), len(sizes), stride, *stamp)
    header = _HEADER.pack(*fields, _native.crc32c(_HEADER.pack(*fields, 0)[:-8]))
    return _Entry(len(sizes), int(offsets[-1]), stride, body or None), header + body


def _pages(offsets: Array) -> bytes:
    """Each has where its records start, where the last ends, and the CRC32C of that plus the page's number."""
    firsts = np.arange(0, len(offsets) - 1, _PAGE_RECORDS)
    pages = offsets.take(firsts[:, None] + np.arange(_PAGE_WORDS), mode="clip")
    pages[:, -1] = [_native.crc32c(page[:-1]) + number for number, page in enumerate(pages)]
    return pages.tobytes()


class RecordIndex:
    """Another format whose records lie end to end gives its own `magic` and `_starts`."""

    magic = MAGIC

    def __init__(
        self, files: Files, folder: str | None, check: Callable[[], None], room: int = IN_MEMORY_BYTES
    ) -> None:
        self._files, self._folder = files, folder
        self._home = folder or cache_folder("indexes")
        self._room = min(room, IN_MEMORY_BYTES)
        self._warned = False
        self._entries = [self._entry(number, check) for number in range(len(files.paths))]
        self.count = sum(entry.records for entry in self._entries)
        self.nbytes = sum(len(entry.offsets or b"") for entry in self._entries)
        self._native = _native.Index(self._entries)
        self._mending = threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_native", "_mending")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._native, self._mending = _native.Index(self._entries), threading.Lock()

    def locate(self, tags: Array) -> Spans:
        """Turns positions into source ids, in place, and returns where those records lie."""
        spans = np.empty((len(tags), 4), np.int64)
        mended: set[int] = set()
        while (number := self._native.locate(tags, spans)) >= 0:
            if number in mended:
                raise self.discard(number)
            mended.add(number)
            self._mend(number)
        return Spans(spans, [])

    def _mend(self, number: int) -> None:
        """For stored offsets that are damaged or gone. Another process may have built them again already."""
        with self._mending:
            old, (path, stamp) = self._entries[number], self._identify(number)
            entry = self._load(path, stamp, old.size)
            if entry is None or entry == old:
                entry = self._build(number, path, stamp, old.size, lambda: None)
            if entry.records != old.records:
                raise self.discard(number)
            self._entries[number] = entry
            self._native = _native.Index(self._entries)

    def discard(self, number: int) -> StorageError:
        """Removes a file's index, which has turned out to be wrong, and gives the error that says so."""
        path = self._identify(number)[0]
        with contextlib.suppress(OSError):
            os.unlink(path)
        fix = "Delete it and make" if os.path.exists(path) else "Make"
        return StorageError(
            f"{path}: the index of {self._files.paths[number]} is out of date, or was damaged or removed while in "
            f"use. {fix} the dataset again, and the index will be rebuilt."
        )

    def _identify(self, number: int) -> tuple[str, tuple[int, ...]]:
        """The index file's path, and a stamp that changes when the data do."""
        path, version = self._files.paths[number], self._files.versions[number]
        if self._folder is None:
            stamp = tuple(field % 2**64 for field in version)
            name = os.fsencode(os.path.realpath(path))
            key = zlib.crc32(name) << 32 | _native.crc32c(name)
        else:
            # A folder of indexes travels with its data, so only their content can tell.
            key = self._files.sample(number)
            stamp = (version.size, key, 0, 0)
        return os.path.join(self._home, f"{os.path.basename(path)[:50]}.{key:016x}.index"), stamp

    def _entry(self, number: int, check: Callable[[], None]) -> _Entry:
        check()
        size = self._files.versions[number].size
        if not size:
            return _Entry(0, 0)
        path, stamp = self._identify(number)
        entry = self._load(path, stamp, size) or self._build(number, path, stamp, size, check)
        self._room -= len(entry.offsets or b"")
        return entry

    def _load(self, path: str, stamp: tuple[int, ...], size: int) -> _Entry | None:
        try:
            with open(path, "rb", buffering=0) as file:
                header = file.read(_HEADER.size)
                magic, version, offsets_crc, count, stride, *saved, crc = _HEADER.unpack(header)
                if (magic, version, tuple(saved), crc) != (self.magic, VERSION, stamp, _native.crc32c(header[:-8])):
                    return None
                if stride:
                    return _Entry(count, size, stride)
                status = os.fstat(file.fileno())
                if status.st_size != _HEADER.size + 8 * _PAGE_WORDS * -(-count // _PAGE_RECORDS):
                    return None
                if status.st_size <= self._room:
                    offsets = file.readall()
                    return _Entry(count, size, offsets=offsets) if zlib.crc32(offsets) == offsets_crc else None
                return _Entry(count, size, stored=(os.fsencode(path), status.st_size, status.st_mtime_ns))
        except (OSError, struct.error):
            return None

    def _starts(self, number: int, check: Callable[[], None]) -> Array:
        """Where each record of a file starts. The first starts at 0."""
        assert isinstance(self._files, RecordFiles)
        if compression := self._files.compression(number):
            raise PipelineError(
                f"Random access needs plain files, but {self._files.paths[number]} is compressed with "
                f"{compression}. Decompress it, pass buffer_size= to shuffle(), or cache() first."
            )
        frames, starts = open_frames(self._files, number, None, lap=0, guess=False, check=check), []
        while chunk := frames.read(1 << 14):
            assert isinstance(chunk.block, Spans)
            starts.append(chunk.block.spans[:, OFFSET].copy())
        return np.concatenate(starts)

    def _build(self, number: int, path: str, stamp: tuple[int, ...], size: int, check: Callable[[], None]) -> _Entry:
        starts = self._starts(number, check)
        if not len(starts):
            return _Entry(0, 0)
        entry, data = serialised(np.append(starts, size), stamp, self.magic)
        self._save(path, data)
        return self._load(path, stamp, size) or entry

    def _save(self, path: str, data: bytes) -> None:
        try:
            with replacing([path], durable=False) as (draft,), open(draft, "wb") as file:
                file.write(data)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"The index cannot be kept in {self._home} ({error.strerror}), so each run will build it "
                    "again. Set STOKER_CACHE_DIR, or pass index=, to name a folder that can be written.",
                    stacklevel=1,
                )
