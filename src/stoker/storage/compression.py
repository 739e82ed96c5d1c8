"""Reads compressed files in bounded pieces, or as a window that slides over their decompressed bytes."""

from __future__ import annotations

import functools
import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from stoker.errors import StokerError
from stoker.extras import need

Read = Callable[[int, int], bytes]  # takes an offset and a size, and comes back short only at the end

SIGNATURE_BYTES = 10
WINDOW_BITS = {"gzip": 31, "zlib": 15}
# Small, since a shuffle has many files open at once.
_READ_BYTES = 64 << 10
_PIECE_BYTES = 128 << 10
# A library's reader drops the piece in which it meets damage, so these are smaller, and of one size.
_LIBRARY_PIECE_BYTES = 64 << 10
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "zlib": rb"x[\x01\x9c\xda]",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
}


class Damaged(Exception):
    """The compressed data cannot go on. The message says why."""


def sniff(head: bytes) -> str | None:
    """The compression that these first bytes claim. Plain data can make the same claim by chance."""
    if head[:3] == b"\x1f\x8b\x08":
        return "gzip"
    if len(head) >= 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0:
        return "zlib"
    return None


def identify(head: bytes) -> str | None:
    """The compression of a file of text, from its first `SIGNATURE_BYTES`. `sniff` would take "80" for zlib."""
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head)), None)


def decompress(read: Read, compression: str, piece_bytes: int = _PIECE_BYTES) -> Iterator[bytes]:
    """Yields the content in pieces of at most `piece_bytes`, then raises `Damaged` if it ended early."""
    if compression not in WINDOW_BITS:
        yield from _through_library(read, compression)
        return
    try:
        yield from _inflate(read, compression, piece_bytes)
    except zlib.error as error:
        raise Damaged(str(error).rpartition(": ")[2]) from None


class Inflated:
    """`window` holds the decompressed bytes from `base` on. It only moves forward."""

    def __init__(self, read: Read, compression: str) -> None:
        self.window = b""
        self.base = 0
        self.damage: str | None = None  # why the data ended early, once it has
        self._pieces = decompress(read, compression)

    def read(self, offset: int, size: int, check: Callable[[], None]) -> bytes:
        self.cover(offset, size, check)
        return self.window[offset - self.base : offset - self.base + size]

    def cover(self, offset: int, size: int, check: Callable[[], None]) -> None:
        """Makes the window hold `size` bytes from `offset`, or all that are left. `check` may raise."""
        end = self.base + len(self.window)
        if end >= offset + size:
            return
        parts = [self.window[offset - self.base :]]
        try:
            for piece in self._pieces:
                check()
                if end + len(piece) > offset:
                    parts.append(piece[max(offset - end, 0) :])
                end += len(piece)
                if end >= offset + size:
                    break
        except Damaged as error:
            self.damage = str(error)
        self.window = b"".join(parts)
        self.base = end - len(self.window)


def _inflate(read: Read, compression: str, piece_bytes: int) -> Iterator[bytes]:
    """Yields all that can be decompressed, in bounded pieces, before it raises for damage."""
    offset, data, inflater = 0, b"", None
    while True:
        if not data:
            data = read(offset, _READ_BYTES)
            offset += len(data)
        at_end = not data
        if inflater is None:
            if at_end:
                return
            data = data.lstrip(b"\0")  # Block devices and tar pad the last member.
            if not data:
                continue
            inflater = zlib.decompressobj(WINDOW_BITS[compression])
        before = inflater.copy()
        try:
            piece = inflater.decompress(data, piece_bytes)
        except zlib.error:
            # A call that fails drops what it had made. Byte by byte, only the last byte's is dropped.
            for at in range(len(data)):
                yield before.decompress(data[at : at + 1])
            raise
        yield piece
        if inflater.eof:
            data, inflater = inflater.unused_data, None
        elif at_end and not piece:
            raise zlib.error("it is cut short")
        else:
            data = inflater.unconsumed_tail


class _Forwards(io.RawIOBase):
    def __init__(self, read: Read) -> None:
        self._read, self._offset = read, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _through_library(read: Read, compression: str) -> Iterator[bytes]:
    import bz2
    import lzma

    packed = io.BufferedReader(_Forwards(read), _READ_BYTES)
    opener: Any = {"bzip2": bz2.BZ2File, "xz": lzma.LZMAFile}.get(compression)
    if opener is None:
        arrow = need("pyarrow", "arrow", f"Reading {compression} files")
        opener = functools.partial(arrow.CompressedInputStream, compression=compression)
    with opener(packed) as file:
        try:
            while piece := file.read1(_LIBRARY_PIECE_BYTES):
                yield piece
        except StokerError:  # A failed read is an OSError too, but says nothing about the data.
            raise
        except (EOFError, OSError, lzma.LZMAError) as error:
            cut = isinstance(error, EOFError) or "Truncated" in str(error)
            raise Damaged("it is cut short" if cut else str(error).rpartition(": ")[2]) from None
