"""The Markdown that the docs carry."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from benchmarks.contract import Options, Row

_HEADINGS = ("workload", "Stoker, rows/s", "peers, rows/s", "ratio", "must", "goal", "CPU seconds", "peak memory, MB")
_PACKAGES = (
    "stoker",
    "numpy",
    "tensorflow-cpu",
    "tensorflow",
    "torch",
    "grain",
    "spdl",
    "trimesh",
    "scipy",
    "scikit-learn",
    "pillow",
    "obstore",
)


def page(rows: list[Row], options: Options) -> str:
    lines = [_line(_HEADINGS), _line("---" for _ in _HEADINGS)]
    lines += [_line((f"`{row.workload}`", *dataclasses.astuple(row)[1 : len(_HEADINGS)])) for row in rows]
    lines += [
        "",
        f"Medians of {options.rounds} interleaved rounds after a warm-up. The ratio is to the best peer. "
        "CPU seconds (for one epoch) and peak memory are Stoker's / the best peer's, "
        "with their worker processes.",
    ]
    if options.rounds < 5 or options.scale != 1:
        lines.append(f"**A trial at scale {options.scale:g}: the targets need full size and at least 5 rounds.**")
    lines += ["", machine(), "", "Settings, and the slowest and fastest round:", ""]
    lines += [f"- `{row.workload}`: {note}" for row in rows for note in row.notes]
    return "\n".join(lines)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def rate_text(rate: float) -> str:
    if rate >= 1e6:
        return f"{rate / 1e6:.2f}M"
    return f"{rate / 1e3:.{0 if rate >= 1e5 else 1}f}k" if rate >= 1e3 else f"{rate:.0f}"


def verdict(target: str, met: bool | None) -> str:
    """`met` is None where a side was not run."""
    return target if met is None else f"{target} ({'met' if met else 'missed'})"


def machine() -> str:
    described = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = described[0].partition(":")[2].strip() if described else platform.machine()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    cores = len(os.sched_getaffinity(0))
    return f"{processor}, {cores} cores, {memory:.0f} GiB, {platform.system()}; {', '.join(versions)}."
