"""Functions that leave the GIL free: one waits, and one computes."""

from __future__ import annotations

import hashlib
import time

_BLOCK = bytes(range(256)) * 1024


def wait_10ms(number: int) -> int:
    time.sleep(0.01)
    return number


def hash_256kb(number: int) -> int:
    hashed = hashlib.blake2b(number.to_bytes(8), digest_size=7)
    hashed.update(_BLOCK)
    return int.from_bytes(hashed.digest())
