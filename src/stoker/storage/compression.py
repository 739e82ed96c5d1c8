"""Reads gzip and zlib files as a window that slides over their decompressed bytes."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator

WINDOW_BITS = {"gzip": 31, "zlib": 15}
_READ_BYTES = 256 << 10
_PIECE_BYTES = 1 << 20


def sniff(head: bytes) -> str | None:
    """The compression that these first bytes claim. Plain data can make the same claim by chance."""
    if head[:3] == b"\x1f\x8b\x08":
        return "gzip"
    if len(head) >= 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0:
        return "zlib"
    return None


class Inflated:
    """`window` holds the decompressed bytes from `base` on. It only moves forward."""

    def __init__(self, read: Callable[[int, int], bytes], compression: str) -> None:
        self.window = b""
        self.base = 0
        self.damage: str | None = None  # why the data ended early, once it has
        self._pieces = _inflate(read, compression)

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
        except zlib.error as error:
            self.damage = str(error).rpartition(": ")[2]
        self.window = b"".join(parts)
        self.base = end - len(self.window)


def _inflate(read: Callable[[int, int], bytes], compression: str) -> Iterator[bytes]:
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
            piece = inflater.decompress(data, _PIECE_BYTES)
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
