"""Measures what a process holds, and says whether that has stayed flat."""

import contextlib
import os
import statistics
from collections import defaultdict

import psutil

# How far the lowest reading of the run's last third may lie above that of both others. The first is for warming
# up. Buffers and idle connections come and go, whereas a leak raises the floor. A gauge that swings has an unsure
# floor, so it also gets the distance from the middle third's lowest reading to its median.
SLACK = {"MB": 12, "thousand objects": 5, "threads": 3, "descriptors": 6, "children": 1}


class Gauges:
    def __init__(self):
        self._readings = defaultdict(list)
        self._code, self._loading = {}, defaultdict(float)

    def read(self, trainer, *, workers=False):
        """`workers`: they too live for the whole run."""
        (objects, modules), children = trainer.ask("objects"), trainer.process.children(recursive=True)
        held = _held(trainer.process) | {"thousand objects": objects / 1e3, "children": len(children)}
        self._note(trainer.name, held, modules, once=["thousand objects"])
        if workers and children:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker = min(children, key=psutil.Process.create_time)
                libraries = {os.path.basename(part.path) for part in worker.memory_maps() if ".so" in part.path}
                self._note(f"{trainer.name}'s oldest worker", _held(worker), libraries, once=["MB"])

    def _note(self, who, values, code, once):
        """A rare error or a stage that moves can load code at any time. That is printed, and left out of `once`."""
        loaded, self._code[who] = sorted(code - self._code.get(who, code)), code
        print(f"    {who}:", ", ".join(f"{value:.0f} {unit}" for unit, value in values.items()))
        if loaded:
            print(f"    {who} has loaded {len(loaded)} more, such as {', '.join(loaded[:4])}")
        for unit, value in values.items():
            readings, value = self._readings[who, unit], value - self._loading[who, unit]
            step = max(value - readings[-1], 0) if loaded and unit in once else 0
            self._loading[who, unit] += step
            readings.append(value - step)

    def verdicts(self):
        """For each gauge, a line and whether it is flat."""
        for (who, unit), values in self._readings.items():
            third = max(len(values) // 3, 1)
            between = values[-2 * third :][:third]
            first, middle, last = min(values[:third]), min(between), min(values[-third:])
            flat = last - max(first, middle) <= SLACK[unit] + statistics.median(between) - middle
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
