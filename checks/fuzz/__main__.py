"""`python -m checks.fuzz [--minutes 10] [TARGET ...]` runs the targets, and fails if any finds something.

Inputs that reach new code are kept under build/fuzz/TARGET, and the next run starts from them. Findings lie there too.
They are tried again first, and go once they pass.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from checks.fuzz.building import ADDRESS, FOLDER, ROOT, THREAD
from checks.fuzz.targets import TARGETS

THREADS = "threads"
_MOST_CRASHES = 5
_PYTHON_NICENESS = 6
_STARTER = ("setarch", "-R", "nice")  # Older sanitizers crash where addresses are very random.
_LIMITS = ("-timeout=300", "-rss_limit_mb=3000")


class Run:
    """The processes of one target, and what they have used."""

    def __init__(self, name, seconds):
        self.name, self.folder, self.seconds = name, FOLDER / name, seconds
        self.clock = self.cpu = 0.0
        self.executions = self.edges = 0
        for part in ("corpus", "findings"):
            (self.folder / part).mkdir(parents=True, exist_ok=True)
        for old in self.findings():
            old.replace(self.folder / "corpus" / old.name)
            old.with_suffix(".txt").unlink(missing_ok=True)

    def findings(self):
        return sorted(path for path in (self.folder / "findings").iterdir() if not path.suffix)

    def process(self, arguments, environment, niceness=0):
        """Its exit status and its output."""
        start, log = time.monotonic(), self.folder / "log"
        with tempfile.TemporaryDirectory() as scratch, log.open("wb") as output:
            child = subprocess.Popen(
                [*_STARTER, f"-n{niceness}", "env", *environment, sys.executable, "-m", *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | {"STOKER_CACHE_DIR": scratch, "OPENBLAS_NUM_THREADS": "1"},
                stdout=output,
                stderr=output,
            )
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
        self.clock += time.monotonic() - start
        self.cpu += usage.ru_utime + usage.ru_stime
        return child.returncode, log.read_text(errors="replace")

    def keep(self, name, output):
        """A failure, with its input if libFuzzer has saved that."""
        (self.folder / "findings" / name).touch()
        (self.folder / "findings" / f"{name}.txt").write_text(output[-60_000:])

    def row(self):
        figures = f"{self.clock / 60:.1f} | {self.cpu / 60:.1f} | {self.executions:,} | {self.edges or '-'}"
        return f"| {self.name} | {figures} | {len(self.findings())} |"


def fuzz(run):
    target, folder = TARGETS[run.name], run.folder
    environment = [
        f"LD_PRELOAD={Path(find_spec('atheris').origin).parents[1] / 'asan_with_fuzzer.so'}",
        # Python frees little at exit.
        "ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=32:malloc_context_size=4:allocator_may_return_null=1",
        "UBSAN_OPTIONS=print_stacktrace=1",
    ]
    for _ in range(_MOST_CRASHES):
        arguments = [
            *("checks.fuzz.worker", run.name, folder / "corpus", folder / "seeds", *_LIMITS),
            f"-max_total_time={max(round(run.seconds - run.clock), 1)}",
            f"-max_len={target.most_bytes}",
            f"-malloc_limit_mb={target.malloc_mb}",
            f"-artifact_prefix={folder / 'findings'}/",
            "-report_slow_units=300",
            "-print_final_stats=1",
        ]
        status, output = run.process(arguments, environment, 0 if target.native else _PYTHON_NICENESS)
        run.executions += int(_last(r"number_of_executed_units: (\d+)", output) or 0)
        run.edges = max(run.edges, int(_last(r" cov: (\d+)", output) or 0))
        if not status:
            return
        run.keep(_last(r"Test unit written to .*/(\S+)", output) or "failure", output)


def race(run):
    asked = ["g++", "-print-file-name=libtsan.so"]  # That of clang 14 crashes when it is preloaded.
    runtime = subprocess.run(asked, check=True, capture_output=True, text=True).stdout.strip()
    # Without libstdc++ there from the start, the runtime could not pass on an exception.
    environment = [f"LD_PRELOAD={runtime}:libstdc++.so.6", "TSAN_OPTIONS=halt_on_error=1"]
    status, output = run.process(["checks.fuzz.threads", run.seconds], environment, _PYTHON_NICENESS)
    run.executions = int(_last(r"rounds: (\d+)", output) or 0)
    if status:
        run.keep("failure", output)


def _last(pattern, text):
    return next(reversed(re.findall(pattern, text)), None)


def main():
    known = [*TARGETS, THREADS]
    parser = argparse.ArgumentParser("python -m checks.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(known)}; all by default")
    parser.add_argument("--minutes", type=float, default=10, help="by the clock, for each target")
    parser.add_argument("--at-once", type=int, default=os.cpu_count(), help="targets; one for each core by default")
    options = parser.parse_args()
    names = list(dict.fromkeys(options.targets)) or known
    if unknown := set(names) - set(known):
        parser.error(f"no target is named {unknown.pop()}. Choose from {', '.join(known)}.")
    if set(names) - {THREADS}:
        if not find_spec("atheris"):
            parser.error("it needs atheris. `make fuzz` installs that.")
        ADDRESS.make()
    if THREADS in names:
        THREAD.make()
    runs = [Run(name, 60 * options.minutes) for name in names]
    with ThreadPoolExecutor(max(options.at_once, 1)) as waiters:
        list(waiters.map(lambda run: race(run) if run.name == THREADS else fuzz(run), runs))
    print("| target | minutes | CPU minutes | executions | edges covered | findings |\n" + "| --- " * 6 + "|")
    print(*(run.row() for run in runs), sep="\n")
    found = [f"{path}.txt" for run in runs for path in run.findings()]
    sys.exit("\n".join(["Found:", *found]) if found else 0)


main()
