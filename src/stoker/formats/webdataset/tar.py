"""Walks the headers of a tar archive: v7, ustar, GNU and pax.

`tarfile` is several times slower, believes any size in a header, and takes a cut or a damaged header for the end.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK = 512
MOST_EXTENSION_BYTES = 1 << 20
MOST_PADDING_BYTES = 1 << 20

_ZEROS = bytes(BLOCK)
_REGULAR = b"0\x007"
_WITHOUT_DATA = b"123456"  # links, devices, folders and pipes
_EXTENSIONS = b"xXgLK"
_PROBLEMS = {ord("1"): "a hard link", ord("2"): "a symbolic link", ord("S"): "a sparse file"}

# Gives `size` bytes from `offset`, or all that are left. Offsets never go back.
Read = Callable[[int, int], bytes]


class Member(NamedTuple):
    name: str
    header: int  # the offset of its first header
    offset: int
    size: int
    problem: str | None  # what it is, if its content is not in the archive as plain bytes


class Damage(NamedTuple):
    offset: int
    what: str


def is_header(block: bytes) -> bool:
    if len(block) < BLOCK:
        return False
    try:
        stored = _number(block[148:156])
    except ValueError:
        return False
    # Adler-32 holds the sum of the bytes, plus 1, if that stays below 65521, as it does for half a block.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2 - sum(block[148:156]) + 256
    return stored == total or stored == total - 256 * sum(byte > 127 for byte in block)  # Some add signed bytes.


def members(read: Read, offset: int) -> Iterator[Member | Damage]:
    """The files from `offset` on. After damage it goes on at the next sound header, and so it does after an end
    marker, since archives may be joined with `cat`. The caller may read a member's data before it asks for more.

    An end marker is two blocks of zeros and some padding. Fewer or far more are a hole, as a download can leave.
    """
    first, zeros, lost = offset, 0, False
    extended: dict[bytes, bytes] = {}
    while len(block := read(offset, BLOCK)) == BLOCK:
        if block == _ZEROS and first == offset:
            first = offset = offset + BLOCK
            zeros += BLOCK
            if zeros > MOST_PADDING_BYTES and not lost:
                yield Damage(offset - zeros, "over 1 MiB of zeros stand where a header should")
                lost = True
            continue
        if zeros == BLOCK and not lost:
            yield Damage(offset - zeros, "zeros stand where a header should")
            lost = True
        zeros = 0
        try:
            if not is_header(block):
                raise ValueError("a header fails its checksum" if offset else "it does not start with a tar header")
            kind, size = block[156], _number(block[124:136])
            if kind in _EXTENSIONS:
                extended |= _extension(kind, read, offset + BLOCK, size)
            elif b"size" in extended:
                size = _decimal(extended[b"size"])
        except ValueError as error:
            if not lost:
                yield Damage(offset, str(error))
            first = offset = offset + BLOCK
            extended, lost = {}, True
            continue
        start, lost = offset + BLOCK, False
        offset = start if kind in _WITHOUT_DATA else start + size + -size % BLOCK
        if kind in _EXTENSIONS:
            first = offset if kind == ord("g") and first == start - BLOCK else first
            continue
        problem = "a sparse file" if any(key.startswith(b"GNU.sparse.") for key in extended) else _PROBLEMS.get(kind)
        if kind in _REGULAR or problem:
            name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or _name(block)
            yield Member(name.decode("utf-8", "surrogateescape"), first, start, offset - start and size, problem)
        first, extended = offset, {}
    if not lost and ((offset > 0 and not zeros) or block.strip(b"\0")):
        yield Damage(offset, "it is cut short" if offset else "it does not start with a tar header")


def _name(block: bytes) -> bytes:
    name = block[:100].partition(b"\0")[0]
    if block[345] and block[257:263] == b"ustar\0":  # GNU keeps other things there.
        return block[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip() or b"0"
    if digits.strip(b"01234567"):
        raise ValueError("a header holds a size that is no number")
    return int(digits, 8)


def _decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 20:
        raise ValueError("a pax header holds a size that is no number")
    return int(digits)


def _extension(kind: int, read: Read, offset: int, size: int) -> dict[bytes, bytes]:
    """What an extended header says of the member after it."""
    if size > MOST_EXTENSION_BYTES:
        raise ValueError(f"an extended header claims {size:,} bytes, and the limit is 1 MiB")
    if kind in b"gK":
        return {}
    data = read(offset, size)
    if kind == ord("L"):
        return {b"path": data.partition(b"\0")[0]}
    found, start = {}, 0
    while start < len(data) and data[start]:  # Each record is "<its own length> <key>=<value>\n".
        space = data.find(b" ", start, start + 21)
        end = start + _decimal(data[start : max(space, 0)])
        key, sign, value = data[space + 1 : end].partition(b"=")
        if not sign or end > len(data) or not value.endswith(b"\n"):
            raise ValueError("a pax header is malformed")
        found[key], start = value[:-1], end
    return found
