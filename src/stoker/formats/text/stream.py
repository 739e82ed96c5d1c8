"""A file of text as pieces of UTF-8, however it is compressed and encoded."""

from __future__ import annotations

import codecs
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stoker.errors import DataError
from stoker.formats.text.encoding import detect_encoding
from stoker.storage import compression
from stoker.storage.files import Files

PIECE_BYTES = 256 << 10
_SAMPLE_BYTES = 4096
_FIRST_WORDS = re.compile(rb"[\x80-\xff][^\r\n]{0,%d}" % (_SAMPLE_BYTES - 1))
_CONTROLS = bytes(range(32))

# Bytes that the encoding does not allow become bytes that UTF-8 does not allow, so that only their row fails.
_KEEP_INVALID = "stoker.keep_invalid"
codecs.register_error(_KEEP_INVALID, lambda error: ("\udcff", getattr(error, "end", 0)))


class Place(NamedTuple):
    """Where a line starts."""

    offset: int = 0  # in bytes of UTF-8, counting any byte-order mark
    line: int = 1
    encoding: str | None = None  # None while all before it is ASCII, which leaves the choice open


class TextStream:
    """The text from a place on. Iterating raises `compression.Damaged`, or a DataError for what is not text."""

    def __init__(self, files: Files, number: int, start: Place, check: Callable[[], None]) -> None:
        self._read = functools.partial(files.read, number)
        self._path, self._size = files.paths[number], files.versions[number].size
        self._start, self._check = start, check
        self.compression = compression.identify(self._read(0, compression.SIGNATURE_BYTES))
        self.encoding = start.encoding

    @property
    def seeks(self) -> bool:
        """Its offsets are those of the file."""
        return not self.compression and self.encoding in (None, "utf-8")

    def __iter__(self) -> Iterator[bytes]:
        wanted = self._start.offset
        if self.encoding in (None, "utf-8"):
            return self._decoded(self._stored(wanted), wanted)
        return self._after(wanted, self._decoded(self._stored(0), 0))

    def _stored(self, offset: int) -> Iterator[bytes]:
        if self.compression:
            return self._after(offset, compression.decompress(self._read, self.compression, PIECE_BYTES))
        return (self._read(start, PIECE_BYTES) for start in range(offset, self._size, PIECE_BYTES))

    def _after(self, offset: int, pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self._check()
            if offset < len(piece):
                yield piece[offset:]
            offset = max(offset - len(piece), 0)

    def _decoded(self, pieces: Iterator[bytes], offset: int) -> Iterator[bytes]:
        while self.encoding is None:
            if (piece := next(pieces, None)) is None:
                return
            if offset and piece.isascii():
                yield piece
                continue
            piece, pieces = _lengthened(piece, pieces)
            if sample := _telling_sample(piece, at_start=not offset):
                found = detect_encoding(sample, self._path)
                self.encoding = "utf-8" if found in ("ascii", "utf-8-sig") else found
                pieces = itertools.chain([piece], pieces)
            else:
                offset += len(piece)
                yield piece
        if self.encoding == "utf-8":
            yield from pieces
            return
        decoder = codecs.getincrementaldecoder(self.encoding)(_KEEP_INVALID)
        try:
            for piece in pieces:
                yield decoder.decode(piece).encode(errors="surrogatepass")
            yield decoder.decode(b"", True).encode(errors="surrogatepass")
        except UnicodeError as error:
            message = f"{self._path}: is not {self.encoding} text ({error}). Name its encoding with encoding=."
            raise DataError(message, self._path) from None


def _lengthened(piece: bytes, pieces: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Adds to a piece until it holds a whole sample, so that the choice does not depend on where pieces end."""
    try:
        while len(piece) < _SAMPLE_BYTES or (piece[:-_SAMPLE_BYTES].isascii() and not piece.isascii()):
            piece += next(pieces)
    except StopIteration:
        pass
    except compression.Damaged as damage:
        pieces = _raising(damage)
    return piece, pieces


def _raising(error: Exception) -> Iterator[bytes]:
    yield from ()
    raise error


def _telling_sample(piece: bytes, at_start: bool) -> bytes:
    """The first stretch that is more than ASCII. It is short, or one damaged byte would rule UTF-8 out."""
    if at_start and (piece.count(0, 0, 256) > 1 or piece.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))):
        return piece[:_SAMPLE_BYTES]
    words = None if piece.isascii() else _FIRST_WORDS.search(piece)
    # The space keeps bytes in the middle of a file from passing for a byte-order mark.
    return b" " + words[0].translate(None, _CONTROLS) + b" " * (len(words[0]) < _SAMPLE_BYTES) if words else b""
