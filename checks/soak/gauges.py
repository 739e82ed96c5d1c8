"""Measures what a process holds, and says whether that has stayed flat."""

import contextlib
from collections import defaultdict

import psutil

# How far the lowest reading of the run's last third may lie above that of both others. The first is for warming
# up. Buffers and idle connections come and go, whereas a leak raises the floor.
SLACK = {"MB": 12, "thousand objects": 5, "threads": 3, "descriptors": 6, "children": 1}


class Gauges:
    def __init__(self):
        self._readings = defaultdict(list)

    def read(self, trainer, *, workers=False):
        """`workers`: they too live for the whole run."""
        objects, children = trainer.ask("objects"), trainer.process.children(recursive=True)
        self._note(
            trainer.name, _held(trainer.process) | {"thousand objects": objects / 1e3, "children": len(children)}
        )
        if workers and children:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._note(f"{trainer.name}'s oldest worker", _held(min(children, key=psutil.Process.create_time)))

    def _note(self, who, values):
        for unit, value in values.items():
            self._readings[who, unit].append(value)

    def verdicts(self):
        """For each gauge, a line and whether it is flat."""
        for (who, unit), values in self._readings.items():
            third = max(len(values) // 3, 1)
            first, middle, last = min(values[:third]), min(values[-2 * third :][:third]), min(values[-third:])
            flat = last - max(first, middle) <= SLACK[unit]
            figures = f"{first:8.1f} {middle:8.1f} {last:8.1f} {max(values):8.1f}"
            yield f"{who + ', ' + unit:42} {figures}{'' if flat else '  GROWS'}", flat

    HEADING = f"{'lowest in each third of the run':42} {'first':>8} {'middle':>8} {'last':>8} {'peak':>8}"


def _held(process):
    return {"MB": process.memory_info().rss / 1e6, "threads": process.num_threads(), "descriptors": process.num_fds()}


def cpu_seconds():
    """Of this process and all below it, living or reaped."""
    total, own = 0.0, psutil.Process()
    for process in [own, *own.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total
