"""A list of files as they were at one moment. Reading a file that has changed since is an error."""

from __future__ import annotations

import functools
import os
import stat
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from stoker import _native
from stoker.errors import StorageError

_SAMPLE_BYTES = 4096
_SAMPLED_FILES = 8


class Version(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int
    inode: int


def version_of(path: str) -> Version:
    try:
        status = os.stat(path)
    except OSError as error:
        raise _unreadable(path, error.errno or 0) from None
    if not stat.S_ISREG(status.st_mode):
        raise StorageError(f"{path}: is not a regular file. Save the data to a file first.")
    return Version(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _unreadable(path: str, number: int) -> StorageError:
    return StorageError(f"{path}: cannot be read: {os.strerror(number)}. Check the file and its permissions.")


def _changed(path: str) -> StorageError:
    return StorageError(f"{path}: changed while it was being read. Let its writer finish, then start the pass again.")


class Files:
    """Holds no descriptor: each read opens its file, so there is nothing to close or to run out of."""

    options_decide_rows = True  # as a choice of columns does, and the folder of an index does not

    def __init__(self, paths: Sequence[str], versions: Sequence[Version]) -> None:
        self.paths = paths
        self.versions = list(versions)
        listed = zip(paths, versions, strict=True)
        self.native = _native.Files([(os.fsencode(path), v.size, v.modified_ns) for path, v in listed])
        self._newer: Self | None = None

    @classmethod
    def of(cls, paths: Sequence[str], *options: Any) -> Self:
        """The files as they are now, under names that outlast a change of the working folder."""
        paths = [os.path.join(os.getcwd(), path) for path in paths]
        return cls(paths, [version_of(path) for path in paths], *options)

    def options(self) -> tuple[Any, ...]:
        """The further arguments of a subclass. Whatever else it has learnt of the files, a copy learns again."""
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.paths, self.versions, *self.options())

    def current(self) -> Self:
        """These files as they are now: itself if none has changed."""
        versions = [version_of(path) for path in self.paths]
        if versions == self.versions:
            return self
        if self._newer is None or versions != self._newer.versions:
            self._newer = type(self)(self.paths, versions, *self.options())
        return self._newer

    @functools.cached_property
    def in_name_order(self) -> Self:
        order = self.by_name
        if order == sorted(order):
            return self
        return type(self)([self.paths[n] for n in order], [self.versions[n] for n in order], *self.options())

    @functools.cached_property
    def by_name(self) -> list[int]:
        """The files in an order that depends neither on how they were listed nor on their folder."""
        keys = [(os.path.basename(path), v.size) for path, v in zip(self.paths, self.versions, strict=True)]
        return sorted(range(len(keys)), key=keys.__getitem__)

    def read(self, number: int, offset: int, size: int) -> bytes:
        """Comes back short only at the end of the file."""
        data, fault = self.native.read(number, offset, size)
        if fault.problem is not _native.Problem.NONE:
            raise self.error(number, fault)
        return data

    def local(self, number: int) -> str:
        """The path for a library that does its own reading. Call it again after a read, to check for a change."""
        now, then = version_of(self.paths[number]), self.versions[number]
        if (now.size, now.modified_ns) != (then.size, then.modified_ns):
            raise _changed(self.paths[number])
        return self.paths[number]

    def blame(self, number: int, error: BaseException) -> None:
        """Raises if a library's error is the fault of the storage, and not of the bytes."""
        self.read(number, 0, 1)
        if isinstance(error, OSError) and error.errno:
            raise _unreadable(self.paths[number], error.errno) from error

    def error(self, number: int, fault: _native.Fault) -> StorageError:
        if fault.problem is _native.Problem.UNREADABLE:
            return _unreadable(self.paths[number], fault.found)
        return _changed(self.paths[number])

    def sample(self, number: int) -> int:
        """A checksum of both ends of a file, which stays the same when the file is moved or copied."""
        size = self.versions[number].size
        head = self.read(number, 0, _SAMPLE_BYTES)
        tail = self.read(number, max(size - _SAMPLE_BYTES, 0), _SAMPLE_BYTES)
        # Not CRC32C: that of whole records, checksums included, says little about their content.
        return zlib.crc32(head) << 32 | zlib.crc32(tail)

    def fingerprinted(self) -> object:
        """What a cache's key holds. Inodes are left out, since machines that share a file may number it differently."""
        stamps = [(v.size, v.modified_ns, v.changed_ns) for v in self.versions]
        return list(self.paths), stamps, self.options() if self.options_decide_rows else ()

    def fingerprint(self) -> str:
        """Tells these data from others, wherever they lie, from all sizes and samples of a few files."""
        seen = [version.size for version in self.versions]
        for number in range(0, len(self.paths), -(-len(self.paths) // _SAMPLED_FILES)):
            try:
                seen.append(self.sample(number))
            except StorageError:
                continue  # Reading reports it, at its place in the order.
        return f"{sum(v.size for v in self.versions)} bytes, content {zlib.crc32(repr(seen).encode()):08x}"
