"""Keeps two threads out of a user's object that may not be safe for both."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from stoker.runtime.lifetime import Lifetime

T = TypeVar("T")


class Turnstile:
    """One for each object, shared by every stage and loader that uses it."""

    def __init__(self, subject: Any) -> None:
        self._subject = subject  # Held, so that its id cannot be reused while this lives.
        self._lock = threading.RLock()
        self._safe: bool | None = None

    @property
    def admits_one(self) -> bool:
        """As far as is known yet."""
        return self._safe is False

    def run(self, lifetime: Lifetime, call: Callable[..., T], *arguments: Any) -> T:
        lock = self._lock
        if not lock.acquire(blocking=False):
            # Pickling can be slow, so it is tried only once a second thread wants in.
            if self._safe is None:
                from stoker.runtime.probe import probe

                picklable = probe(self._subject).picklable
                self._safe = picklable if self._safe is None else self._safe  # Another thread may have been quicker.
            if self._safe:
                return call(*arguments)
            while not lock.acquire(timeout=0.05):  # Its holder may be stuck, and this pass closed meanwhile.
                lifetime.check()
        try:
            return call(*arguments)
        finally:
            lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return _turnstile, (self._subject, self._safe is not False)


_turnstiles: weakref.WeakValueDictionary[int, Turnstile] = weakref.WeakValueDictionary()


def _turnstile(subject: Any, trust_if_picklable: bool) -> Turnstile:
    turnstile = _turnstiles.setdefault(id(subject), Turnstile(subject))
    if not trust_if_picklable:
        turnstile._safe = False
    return turnstile


def _renew_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    for turnstile in list(_turnstiles.values()):
        turnstile._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


def for_function(function: Callable[..., Any]) -> Turnstile:
    """Admits many threads, unless the function cannot be pickled: then it holds a file or a connection."""
    owner = getattr(function, "__self__", None)
    return _turnstile(function if owner is None or isinstance(owner, ModuleType) else owner, True)


def for_sequence(sequence: Any) -> Turnstile:
    return _turnstile(sequence, False)
