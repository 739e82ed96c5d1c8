"""Who owns the threads of a pass, and the one way to stop them."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from stoker import _native
from stoker.errors import WorkerError
from stoker.runtime.inherited import Inherited

# A thread that is blocked in the user's code cannot be interrupted. It is a daemon, and is left behind
# after this long; it ends as soon as that code returns.
_JOIN_SECONDS = 0.25
_PREFIX = "stoker: "

Result = TypeVar("Result")


class Stopped(BaseException):
    """Unwinds a thread whose pass was closed."""


class NoThread(WorkerError):
    """The system has refused a new thread, as under `ulimit -u` or a cgroup's `pids.max`."""


class Signal:
    """Wakes one waiting thread. Unlike with a Condition, notifying never blocks, so a finaliser may do it."""

    def __init__(self) -> None:
        self._quiet = threading.Lock()  # locked while there is no news
        self._quiet.acquire()

    def notify(self) -> None:
        if self._quiet.locked():
            with contextlib.suppress(RuntimeError):  # Another thread has just done the same.
                self._quiet.release()

    def wait(self, most_seconds: float = -1) -> bool:
        """Returns whether there was news. On the main thread it soon returns without, since a Ctrl-C that lands just
        before the wait, or on another thread, would not end it."""
        is_main = threading.get_ident() == threading.main_thread().ident
        return self._quiet.acquire(timeout=0.1 if is_main else most_seconds)

    def sleep(self, seconds: float) -> None:
        """Returns sooner if there is news."""
        self._quiet.acquire(timeout=seconds)


class Lifetime:
    """A pass, or a part of one that can end sooner. Stopping it stops its children."""

    def __init__(self, parent: Lifetime | None = None) -> None:
        # True once it is not empty. A list, since a loop over rows can test that almost for free.
        self.stopped: list[bool] = []
        self._parent = parent
        self._callbacks: set[Callable[[], None]] = set()
        self._threads: set[threading.Thread] = parent._threads if parent else set()
        # What other modules keep for as long as the pass, by their class.
        self.kept: dict[type, Any] = parent.kept if parent else {}
        if parent:
            parent.on_stop(self.stop)
        else:
            _roots.add(self)
            self.inherited = Inherited()

    @property
    def root(self) -> Lifetime:
        """The lifetime of the whole pass."""
        return self._parent.root if self._parent else self

    def one_for_pass(self, key: type, make: Callable[[], Result]) -> Result:
        """Returns what the whole pass keeps under `key`, which the first caller makes."""
        found: Result | None = self.kept.get(key)
        return self.kept.setdefault(key, make()) if found is None else found

    def on_stop(self, callback: Callable[[], None]) -> None:
        """`callback` must not block, and may be called twice."""
        self._callbacks.add(callback)
        if self.stopped:
            callback()

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    def run(self, call: Callable[..., Result], *arguments: Any) -> Result:
        """Makes the call with this as the thread's current lifetime, which `cancellation.check` looks at."""
        outer, current.lifetime = current.lifetime, self
        try:
            return call(*arguments)
        finally:
            current.lifetime = outer

    def spawn(self, name: str, target: Callable[[], None]) -> None:
        """Raises `NoThread` if the system has none to give."""
        thread = threading.Thread(
            target=self.run, args=[self.root.inherited.run, target], name=_PREFIX + name, daemon=True
        )
        self._threads.difference_update([old for old in list(self._threads) if old.ident and not old.is_alive()])
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # It broke the lock that start() waits on.
                raise KeyboardInterrupt from None
            self._threads.discard(thread)
            raise NoThread(f"No thread could be started for {name}: {error}. Raise the limit on threads.") from error

    def stop(self) -> None:
        self.stopped.append(True)
        if self._parent:
            self._parent._callbacks.discard(self.stop)
        for callback in list(self._callbacks):
            callback()
        self._callbacks.clear()

    def close(self) -> None:
        """Stops, and waits briefly for the threads."""
        self.stop()
        _join(list(self._threads))
        _roots.discard(self)
        if self._parent is None:
            self.kept.clear()


class _Current(threading.local):
    lifetime: Lifetime | None = None


current = _Current()


def on_pipeline_thread() -> bool:
    return threading.current_thread().name.startswith(_PREFIX)


def _join(threads: list[threading.Thread]) -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


_roots: set[Lifetime] = set()


@atexit.register
def close_all() -> None:
    for root in list(_roots):
        root.stop()
    threads = [thread for thread in threading.enumerate() if thread.name.startswith(_PREFIX)]
    _join(threads)
    if any(thread.is_alive() for thread in threads):
        # Python ends such a thread by unwinding it, which aborts the process if it is inside C++, as in torch.
        _native.park_instead_of_aborting()


def _disown() -> None:
    """Stops every pass in a forked child, which has none of their threads and would wait for them for ever."""
    for root in list(_roots):
        root.stop()
    _roots.clear()
    current.lifetime = None


os.register_at_fork(after_in_child=_disown)
