"""A process's ancestors and descendants, as far as /proc shows them."""

from __future__ import annotations

import ctypes
import glob
import os
import signal
import sys
from collections import defaultdict
from typing import NamedTuple

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


class _Process(NamedTuple):
    id: int
    parent: int
    group: int
    session: int


def launcher(variable: str | None) -> int:
    """The nearest ancestor that was not started with this process's value of `variable`, or 0 if none is in sight.

    Those between, such as a wrapping shell script, belong to the same rank.
    """
    process = os.getppid()
    setting = variable and os.fsencode(f"{variable}={os.environ[variable]}")
    while setting and setting in _read(process, "environ").split(b"\0"):
        process = found.parent if (found := _process(process)) else 0
    return process


def groups_below() -> set[int]:
    """The process groups of this process's descendants, apart from those in its own session."""
    children = defaultdict(list)
    for process in filter(None, map(_process, map(int, glob.glob("[0-9]*", root_dir="/proc")))):
        children[process.parent].append(process)
    descendants = children.pop(os.getpid(), [])
    for process in descendants:
        descendants += children.pop(process.id, [])
    return {process.group for process in descendants if process.session != os.getsid(0)}


def adopt_orphans() -> None:
    """Keeps descendants whose parents end, daemons too, below this process."""
    _control(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _control(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _control(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _process(number: int) -> _Process | None:
    fields = _read(number, "stat").rpartition(b")")[2].split()  # The name before it may hold any character.
    return _Process(number, *map(int, fields[1:4])) if fields else None


def _read(process: int, name: str) -> bytes:
    try:
        with open(f"/proc/{process}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""
