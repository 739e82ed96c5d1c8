"""What a script costs in a fresh interpreter, by its own account."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.contract import BenchmarkError


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def cost_of(script: str, arguments: list[str], environment: Mapping[str, str] | None = None) -> Cost:
    """`script` prints the three fields of a `Cost`."""
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, env=environment)
    if done.returncode:
        raise BenchmarkError(done.stderr)
    return Cost(*map(float, done.stdout.split()))


def median_cost(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))
