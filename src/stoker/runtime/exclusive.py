"""Keeps two threads out of a user's object that may not be safe for both."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Turnstile:
    """One for each object, shared by every stage and loader that uses it."""

    def __init__(self, subject: Any, trust_if_picklable: bool) -> None:
        self._subject = subject  # Held, so that its id cannot be reused while this lives.
        self._lock = threading.RLock()
        self._safe: bool | None = None if trust_if_picklable else False

    def run(self, call: Callable[..., T], *arguments: Any) -> T:
        if not self._lock.acquire(blocking=False):
            # Pickling can be slow, so it is tried only once a second thread wants in.
            if self._safe is None:
                self._safe = _can_pickle(self._subject)
            if self._safe:
                return call(*arguments)
            self._lock.acquire()
        try:
            return call(*arguments)
        finally:
            self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return _turnstile, (self._subject, self._safe is not False)


_turnstiles: weakref.WeakValueDictionary[int, Turnstile] = weakref.WeakValueDictionary()


def _turnstile(subject: Any, trust_if_picklable: bool) -> Turnstile:
    return _turnstiles.setdefault(id(subject), Turnstile(subject, trust_if_picklable))


def for_function(function: Callable[..., Any]) -> Turnstile:
    """Admits many threads, unless the function cannot be pickled: then it holds a file or a connection."""
    return _turnstile(getattr(function, "__self__", function), True)


def for_sequence(sequence: Any) -> Turnstile:
    return _turnstile(sequence, False)


class _Discard:
    def write(self, data: Any) -> None:
        pass


def _can_pickle(subject: Any) -> bool:
    import cloudpickle

    try:
        cloudpickle.Pickler(_Discard(), protocol=5, buffer_callback=lambda buffer: None).dump(subject)
    except Exception:
        return False
    return True
