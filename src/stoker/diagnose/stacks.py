"""Turns a stage's samples into stacks with their source, and picks the lines worth showing."""

from __future__ import annotations

import functools
import linecache
import os
from collections import Counter
from collections.abc import Mapping
from itertools import dropwhile

from stoker.diagnose.findings import Frame, Line, Stack
from stoker.runtime import statistics
from stoker.runtime.sampler import BLURRED
from stoker.runtime.usercode import sharing
from stoker.runtime.usercode.kinds import is_users_file

_STOKER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_STACKS, _MOST_LINES, _MOST_IN_A_CHAIN = 200, 8, 3
_LONGEST_SOURCE = 200
_FEWEST_SAMPLES = 3


def stacks_and_lines(
    samples: Mapping[statistics.Stack, int], *, blocks: bool
) -> tuple[tuple[Stack, ...], tuple[Line, ...]]:
    """A stage's stacks and hottest lines. `blocks`: it hardly computes, so even a late sample finds the right line."""
    frame = functools.cache(_frame)
    counts: Counter[tuple[Frame, ...]] = Counter()
    for calls, count in samples.items():
        if calls[-1][0] == sharing.__file__:  # It was waiting for its turn, behind the thread that is to blame.
            continue
        if calls[0] == BLURRED:
            calls = calls[1:] if blocks else ()
        # Stoker's own calls lead up to the user's function. If there is none, they are all there is to show.
        shown = tuple(dropwhile(lambda call: call[0].startswith(_STOKER), calls)) or calls
        counts[tuple(frame(*call) for call in shown)] += count
    stacks = tuple(Stack(frames, count) for frames, count in counts.most_common(_MOST_STACKS))
    return stacks, _lines(counts) if counts.total() >= _FEWEST_SAMPLES else ()


def _frame(path: str, line: int, function: str) -> Frame:
    own = is_users_file(path) and not path.startswith("<frozen")
    return Frame(function, path, line, linecache.getline(path, line).strip()[:_LONGEST_SOURCE], own)


def _lines(stacks: Counter[tuple[Frame, ...]]) -> tuple[Line, ...]:
    counts: Counter[Frame] = Counter()
    depths: dict[Frame, int] = {}
    lines: dict[tuple[str, int], Frame] = {}
    for frames, count in stacks.items():
        # A comprehension or a lambda is a call of its own on the line that holds it.
        own = {
            lines.setdefault((frame.path, frame.line), frame): depth for depth, frame in enumerate(frames) if frame.own
        }
        depths |= own
        counts.update(dict.fromkeys(own, count))
    total = stacks.total()
    # Lines that are on most stacks call one another. The outer ones only pass the work on.
    chain = sorted((frame for frame in counts if 2 * counts[frame] > total), key=depths.__getitem__)
    kept = counts.keys() - set(chain[:-_MOST_IN_A_CHAIN])
    ranked = sorted(kept, key=lambda frame: (-counts[frame], -depths[frame], frame.path, frame.line))
    return tuple(Line(frame, counts[frame] / total) for frame in ranked[:_MOST_LINES])
