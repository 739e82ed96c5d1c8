"""Checks the arguments of transforms, and puts them in one form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.errors import PipelineError, whole_number


def numbers(name: str, given: Any) -> tuple[float, ...]:
    """One finite number or several."""
    try:
        values = tuple(map(float, given.tolist() if getattr(given, "ndim", 0) else np.atleast_1d(given).tolist()))
    except (TypeError, ValueError):
        values = ()
    if not values or not all(map(math.isfinite, values)):
        raise PipelineError(f"{name} must be a finite number or a list of them, but is {given!r}.")
    return values


def number(name: str, given: Any, least: float, most: float = math.inf) -> float:
    values = numbers(name, given)
    if len(values) != 1 or not least <= values[0] <= most:
        raise PipelineError(f"{name} must be a number {_within(least, most)}, but is {given!r}.")
    return values[0]


def interval(name: str, given: Any, least: float, most: float = math.inf) -> tuple[float, float]:
    values = numbers(name, given)
    if len(values) != 2 or not least <= values[0] <= values[1] <= most:
        raise PipelineError(f"{name} must be a pair (low, high) of numbers {_within(least, most)}, but is {given!r}.")
    return values[0], values[1]


def sides(size: int | Sequence[int]) -> tuple[int, ...]:
    """One length, or a height and a width."""
    given: Any = size if np.ndim(size) else [size]
    if len(given) not in (1, 2):
        raise PipelineError(f"size must be a number of pixels or a pair (height, width), but is {size!r}.")
    return tuple(whole_number("size", side, 1) for side in given)


def _within(least: float, most: float) -> str:
    return f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
