"""Lets the ranks of a torch process group agree. Each call is collective: all ranks make it, in the same order.

A rank can fail while the others are in a `vote`, and collectives must match. So `vote` and `any_failed` add up the same
three counts, of which the last is of failures.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Ballot(NamedTuple):
    """What a rank has for the next step, or what any rank has."""

    real: bool = False  # an element that is no padding
    empty: bool = False
    failed: bool = False


def add_up(array: NDArray[Any]) -> None:
    """Replaces it with the sum over all ranks."""
    torch: Any = sys.modules["torch"]
    on_host = any(name in str(torch.distributed.get_backend()) for name in ("gloo", "mpi"))
    here = torch.from_numpy(array)
    there = here if on_host else here.to(torch.accelerator.current_accelerator())
    torch.distributed.all_reduce(there)
    here.copy_(there)


def vote(own: Ballot, world_size: int) -> Ballot:
    """For each claim, whether any rank makes it."""
    if world_size == 1:
        return own
    counts = np.array(own, np.int32)
    add_up(counts)
    return Ballot._make(count > 0 for count in counts.tolist())


def any_failed(failed: bool, world_size: int) -> bool:
    """It ends any vote that other ranks are in, and goes round again until they have come here too, which only this
    call's -1 in the first count can show."""
    while True:
        counts = np.array([-1, 0, failed], np.int32)
        add_up(counts)
        if counts[0] == -world_size:
            return bool(counts[2])
