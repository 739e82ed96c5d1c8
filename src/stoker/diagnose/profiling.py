"""Keeps the history of every loader and plain loop that a script runs, for `stoker profile`."""

from __future__ import annotations

import os
import sys
from types import FrameType

from stoker.diagnose.history import History
from stoker.plan.tree import without_seeds

_STOKER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_KEPT = 16


class Profile:
    """The histories of a script's loops.

    Each is known by its pipeline and the place that started it, so a dataset built anew each epoch is one, whatever
    its seeds. A script that makes ever more, as one for each file, keeps those that ran longest and the latest.
    """

    def __init__(self) -> None:
        self._histories: dict[tuple[str, str], list[History]] = {}

    def loop(self, pipeline: str, history: History) -> History:
        """Returns the history for a pass of a plain `for` loop: that of its earlier passes, or else its own."""
        histories = self._alike(pipeline)
        if not histories:
            histories.append(history)
        history.resources.consumer, histories[0].may_start_thread = histories[0].stopwatch.consumer, True
        return histories[0]

    def loader(self, pipeline: str, history: History) -> None:
        """Adds a loader's history. Of loaders that are alike, the one that has run longest is kept, and the latest."""
        history.may_start_thread = True
        histories = self._alike(pipeline)
        histories[:] = [*sorted(histories, key=_seconds)[-1:], history]

    def _alike(self, pipeline: str) -> list[History]:
        kept, key = self._histories, (without_seeds(pipeline), _place())
        if key not in kept and len(kept) >= _MOST_KEPT:
            idle = [(old, all_) for old, all_ in list(kept.items()) if not any(h.stopwatch.is_running for h in all_)]
            if older := idle[: -_MOST_KEPT // 4]:
                kept.pop(min(older, key=lambda pair: max(map(_seconds, pair[1]), default=0))[0], None)
        return kept.setdefault(key, [])

    def histories(self) -> list[tuple[str, History]]:
        """The histories, the longest first, each with the place that started it."""
        found = [(place, max(histories, key=_seconds)) for (_, place), histories in list(self._histories.items())]
        return sorted(found, key=lambda pair: -_seconds(pair[1]))


def _seconds(history: History) -> float:
    return history.stopwatch.read().seconds


def _place() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_STOKER):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


current: Profile | None = None
