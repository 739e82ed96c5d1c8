"""What a fresh process pays to import Stoker and get the first batch of `records`, beyond importing NumPy."""

from __future__ import annotations

import os
import tempfile

from benchmarks.contract import Options, Row
from benchmarks.cost import Cost, cost_of, median_cost
from benchmarks.workloads import records

_MOST_MEGABYTES, _MOST_SECONDS = 20, 0.15

# It imports nothing of the harness, which would count. VmHWM, since `ru_maxrss` starts from the parent's size.
_SCRIPT = """
import sys, time
start, cpu = time.perf_counter(), time.process_time()
{work}
seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
with open("/proc/self/status") as status:
    print(seconds, cpu, int(status.read().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)
"""
_NUMPY = "import numpy"
_STOKER = f"""
import stoker
features = {{"feats": stoker.Raw("float64", ({records.WIDTH},))}}
batch = next(iter(stoker.read_tfrecord(sys.argv[1:], features).batch({records.RECORDS.batch_size})))
"""


def _cost(work: str, paths: list[str], bytecode: str) -> Cost:
    # An installed package comes compiled and an editable one may not, so the warm-up compiles both sides alike.
    environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    return cost_of(_SCRIPT.format(work=work), paths, environment)


def _spread(costs: list[Cost]) -> str:
    least, most = (Cost(*map(pick, zip(*costs, strict=True))) for pick in (min, max))
    return f"{least.seconds:.3f} to {most.seconds:.3f} s, {least.megabytes:.0f} to {most.megabytes:.0f} MB"


class Footprint:
    name = "footprint"

    def run(self, options: Options) -> Row:
        """Ignores `only`, since the figure means nothing without NumPy's."""
        paths = records.FILES.ready(options.data, options.scaled(records.RECORDS.rows))
        with tempfile.TemporaryDirectory() as bytecode:
            rounds = [[_cost(work, paths, bytecode) for work in (_STOKER, _NUMPY)] for _ in range(1 + options.rounds)]
        stoker_costs, numpy_costs = (list(costs) for costs in zip(*rounds[1:], strict=True))
        ours, base = median_cost(stoker_costs), median_cost(numpy_costs)
        seconds, megabytes = ours.seconds - base.seconds, ours.megabytes - base.megabytes
        met = seconds <= _MOST_SECONDS and megabytes <= _MOST_MEGABYTES
        return Row(
            self.name,
            f"first batch in {ours.seconds:.3f} s",
            f"`import numpy` in {base.seconds:.3f} s",
            f"{seconds:+.3f} s, {megabytes:+.1f} MB",
            f"+{_MOST_SECONDS} s, +{_MOST_MEGABYTES} MB ({'met' if met else 'missed'})",
            "-",
            f"{ours.cpu_seconds:.2f} / {base.cpu_seconds:.2f}",
            f"{ours.megabytes:.0f} / {base.megabytes:.0f}",
            (f"Stoker (no settings) {_spread(stoker_costs)}; NumPy {_spread(numpy_costs)}",),
        )


FOOTPRINT = Footprint()
