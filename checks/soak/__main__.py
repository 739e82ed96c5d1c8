"""Runs several pipelines under worker kills, storage faults and restarts at other world sizes.

Each sample must come once in each epoch, with the right contents, and what the processes hold must stay flat.
There are three trainers. "steady" keeps its loaders and its workers for the whole run, so that no restart hides a leak.
"elastic" lives as long, but its workers are killed and its loaders replaced. "mortal" is also killed itself.
The seed fixes the soak's choices, but not how they fall in time.
"""

import argparse
import contextlib
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks import s3
from benchmarks.proxy import proxy
from checks.soak import pipelines
from checks.soak.gauges import Gauges, cpu_seconds
from checks.soak.jobs import Elastic, Steady
from checks.soak.trainer import Failure, Trainer

PASSING_FAULTS = {"reset": 8, "short": 8, 429: 4, 500: 4, 503: 8, "stall": 1, None: 600}  # with their weights
BUCKET_FOLDERS = {"streamed": "records", "compressed": "gzip", "parquet": "parquet"}


class Soak:
    def __init__(self, stack, seed, plant):
        self.tally, self.gauges = Counter(), Gauges()
        self._rng, self._network_rng = random.Random(seed), random.Random(seed)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stoker-soak-")))
        os.environ["STOKER_CACHE_DIR"] = str(folder / "indexes")
        (folder / "server").mkdir()
        port, self._data = stack.enter_context(s3.server(folder / "server")), folder / "data"
        pipelines.write(self._data, port)
        self._proxies = calm, rough = [stack.enter_context(proxy(port)) for _ in range(2)]

        def trainer(name, front):
            started = Trainer(name, pipelines.Site(self._data, front.port), plant)
            stack.callback(started.kill)
            return started

        self._steady = trainer("steady", calm)
        self._elastic, self._mortal = trainer("elastic", rough), trainer("mortal", rough)
        hosts = [self._elastic, self._elastic, self._mortal]
        self._jobs = [Elastic(name, hosts, self._rng, self.tally) for name in pipelines.PIPELINES]
        self._steady_jobs = [
            Steady(name, self._steady, self.tally, endless=name in ("indexed", "compressed", "parquet"))
            for name in pipelines.PIPELINES
        ]
        calm.fault, rough.fault = self._passing_fault, self._any_fault
        for job in self._jobs:
            job.start()

    def _passing_fault(self, request):
        [fault] = self._network_rng.choices([*PASSING_FAULTS], [*PASSING_FAULTS.values()])
        self.tally["passing storage faults"] += fault is not None
        return fault

    def _any_fault(self, request):
        down = [f"/{BUCKET_FOLDERS[job.name]}/" for job in self._jobs if job.in_outage]
        if request.covers(request.start or 0) and any(folder in request.path for folder in down):
            return self._network_rng.choice([403, 500])
        return self._passing_fault(request)

    def round(self):
        """A step of every rank of every job, with mishaps between them."""
        chance = self._rng.random
        self.tally["rounds"] += 1
        for job in self._steady_jobs:
            job.step()
        victim = self._rng.choice(self._jobs)
        for job in self._jobs:
            if job is victim and chance() < 0.3:
                self.tally["workers killed"] += self._rng.choice([self._elastic, self._mortal]).kill_worker(self._rng)
            job.step()
            if chance() < 0.25:
                job.checkpoint()
            if chance() < 0.06:
                job.stop()
                job.start()
            if job.name in BUCKET_FOLDERS and chance() < 0.05:
                job.begin_outage()
        if chance() < 0.04:
            self._mortal.kill()
            self._mortal.start()
            self.tally["trainers killed"] += 1
            for job in self._jobs:
                job.revive(self._mortal)
        if chance() < 0.02:
            for name in ("cache", *(f"copies-{front.port}" for front in self._proxies)):
                shutil.rmtree(self._data / name, ignore_errors=True)
            self.tally["caches deleted"] += 1
        for front in self._proxies:
            front.requests.clear()

    def measure(self):
        """The elastic trainer is measured with no loader open, since it has more ranks at some times than at others."""
        for job in self._jobs:
            job.checkpoint()
            job.stop()
        time.sleep(1)  # Threads that wait for storage end soon after their last request.
        self.gauges.read(self._steady, workers=True)
        self.gauges.read(self._elastic)
        for job in self._jobs:
            job.start()

    def run(self, seconds, cores):
        start, spent = time.monotonic(), cpu_seconds()
        readings = max(round(seconds / 60), 3)
        for reading in range(1, readings + 1):
            while (elapsed := time.monotonic() - start) < seconds * reading / readings:
                self.round()
                time.sleep(min(max((cpu_seconds() - spent) / cores - (time.monotonic() - start), 0), 5))
            self.measure()
            print(
                f"{elapsed / 60:5.1f} min: {self.tally['rounds']} rounds, {self.tally['epochs checked']} epochs",
                flush=True,
            )
        print(f"{(cpu_seconds() - spent) / (time.monotonic() - start):.2f} cores were used, the S3 server's included")


def main():
    parser = argparse.ArgumentParser("python -m checks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--cores", type=float, default=0.25, help="steps are slowed so as to use about this many")
    parser.add_argument("--plant", choices=["loss", "repeat", "leak"], help="a fault, to show that the soak finds it")
    given = parser.parse_args()
    if not s3.only_loopback_is_up():
        parser.error("run it under tests/loopback-only, which needs unshare and ip")
    if not s3.program():
        parser.error(f"it needs an S3 server: {s3.INSTALL}")
    print(f"seed {given.seed}", flush=True)
    failures = []
    with contextlib.ExitStack() as stack:
        soak = Soak(stack, given.seed, given.plant)
        try:
            soak.run(given.minutes * 60, given.cores)
        except Failure as failure:
            failures.append(str(failure))
    for name, count in sorted(soak.tally.items()):
        print(f"{count:12,} {name}")
    print(Gauges.HEADING)
    for line, flat in soak.gauges.verdicts():
        print(line)
        failures += [] if flat else [line]
    if not soak.tally["epochs checked"]:
        failures.append("no epoch was completed")
    print(
        *(f"FAILED: {failure}" for failure in failures),
        f"{'failed' if failures else 'passed'}, seed {given.seed}",
        sep="\n",
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
