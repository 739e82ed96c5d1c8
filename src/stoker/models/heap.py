"""Hands freed memory back to the system, which glibc would keep, without changing any setting of the allocator."""

from __future__ import annotations

import ctypes
import functools
import mmap

_BLOCK_BYTES = 1 << 20
_MOST_KEPT_BYTES = 64 << 20  # at the end of a thread's heap


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None)
    if not hasattr(library, "malloc_trim"):
        return None
    library.malloc.argtypes, library.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    library.free.argtypes, library.free.restype = [ctypes.c_void_p], None
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    library.malloc_trim.argtypes = [ctypes.c_size_t]
    return library


def age() -> None:
    """Makes a new process allocate as an old one does: once glibc has freed a large block, it stops mapping such."""
    if glibc := _glibc():
        glibc.free(glibc.malloc(_MOST_KEPT_BYTES // 2 - _BLOCK_BYTES))


def give_back(freed: int) -> None:
    """Call it on the thread that had allocated the `freed` bytes.

    `malloc_trim` releases every heap's holes, but not the free end of a thread's heap. So this takes that end for
    itself, without touching it, and drops its pages.
    """
    if (glibc := _glibc()) is None:
        return
    blocks = [glibc.malloc(_BLOCK_BYTES) for _ in range((freed + _MOST_KEPT_BYTES) // _BLOCK_BYTES)]
    for block in filter(None, blocks):
        glibc.madvise(block + -block % mmap.PAGESIZE, _BLOCK_BYTES - mmap.PAGESIZE, mmap.MADV_DONTNEED)
        glibc.free(block)
    glibc.malloc_trim(0)
