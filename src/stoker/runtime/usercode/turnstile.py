"""The gate to a user's function or sequence, through which each thread gets one that it has to itself."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.runtime.lifetime import Lifetime

if TYPE_CHECKING:
    from stoker.runtime.context import Context
    from stoker.runtime.usercode.access import FunctionAccess

_WORKERS_BUDGET = 1 << 30  # They make no copies.


class Turnstile:
    """Holds a user's function or sequence, its *subject*, and lends it to threads so that they cannot interfere."""

    def __init__(self, subject: Any, in_turn: bool = False) -> None:
        """`in_turn`: even copies of it are used by one thread at a time."""
        self.subject, self._in_turn = subject, in_turn
        self.set_up = threading.local()  # what each thread has made for it, and for which copy
        self.admits_one = False  # as far as the latest pass has shown

    def access(self, context: Context) -> FunctionAccess:
        """Returns this pass's analysis of the subject. Each pass makes its own, as the user may change the subject."""
        root = context.lifetime.root
        accesses = _accesses(root)
        if (access := accesses.get(self)) is None:
            from stoker.runtime.usercode.access import FunctionAccess

            budget = context.ledger.budget if context.ledger else _WORKERS_BUDGET
            access = accesses.setdefault(
                self, FunctionAccess(self.subject, root, budget, in_turn=self._in_turn and not context.at_once)
            )
        return access

    def lent(
        self, context: Context, *, at_once: bool = False, access: FunctionAccess | None = None
    ) -> contextlib.AbstractContextManager[Any]:
        """Gives the subject for this thread to use on one chunk. Pass `access` if it has been looked up already."""
        if context.unguarded:
            return contextlib.nullcontext(self.subject)
        access, at_once = access or self.access(context), at_once or context.at_once
        # A look, or a pipeline too short for threads, would spend longer on a copy than on its work.
        lending = access.lent(copied=not context.inline, at_once=at_once)
        self.admits_one = access.takes_turns and not at_once
        return lending

    def __reduce__(self) -> tuple[Any, ...]:
        return Turnstile, (self.subject, self._in_turn)


def _accesses(lifetime: Lifetime) -> weakref.WeakKeyDictionary[Turnstile, FunctionAccess]:
    return lifetime.one_for_pass(Turnstile, weakref.WeakKeyDictionary)


@contextlib.contextmanager
def paused(turnstiles: tuple[Turnstile, ...], lifetime: Lifetime) -> Iterator[None]:
    """Keeps this pass's threads out of these subjects, as while they are pickled."""
    with contextlib.ExitStack() as held:
        for access in filter(None, map(_accesses(lifetime.root).get, turnstiles)):
            held.enter_context(access.paused())
        yield


def alter_their_process(turnstiles: tuple[Turnstile, ...]) -> bool:
    """Whether any of the subjects seeds a global generator, or calls a library that is not made for threads."""
    if not turnstiles:
        return False
    from stoker.runtime.usercode.reach import Reach

    return Reach(*(turnstile.subject for turnstile in turnstiles)).alters_its_process()
