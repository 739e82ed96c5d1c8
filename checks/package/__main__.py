"""Runs the trials of the package, and prints a table of them. It needs the dependency group `package`."""

import argparse
import os
import shutil
import sys
import tempfile

from checks.package import contents
from checks.package.environments import ROOT, TOOLS, Failure, Scratch
from checks.package.trials import EXTRAS, FRAMEWORKS, Trials

_STEPS = ("wheel", "sdist", "git", "types", "extras", "lowest")


def _arguments():
    parser = argparse.ArgumentParser("python -m checks.package", description=__doc__)
    parser.add_argument(
        "pythons",
        nargs="*",
        metavar="PYTHON",
        default=[sys.executable],
        help="interpreters, the oldest first; only it gets each extra alone, and the lower bounds",
    )
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=_STEPS, help="git installs the last commit")
    parser.add_argument("--extras", nargs="+", choices=["base", *EXTRAS], default=["base", *EXTRAS])
    arguments = parser.parse_args()
    if absent := [name for name in ("uv", "auditwheel", "patchelf", "mypy") if not (TOOLS / name).exists()]:
        parser.error(f"this environment lacks {', '.join(absent)}. Run `make package`, or pip install --group package")
    if absent := [python for python in arguments.pythons if not shutil.which(python)]:
        parser.error(f"there is no interpreter {', '.join(absent)}")
    return arguments


class _Table:
    def __init__(self):
        self._rows = [("check", "Python", "result", "details"), ("---",) * 4]
        self.has_failed = False

    def tried(self, name, version, trial, *arguments, **options):
        try:
            passed, details = True, trial(*arguments, **options)
        except Failure as failure:
            passed, details, self.has_failed = False, "see above", True
            print(failure, file=sys.stderr)
        self._rows.append((name, version, "passed" if passed else "FAILED", details))
        print(*self._rows[-1], sep=" | ", file=sys.stderr, flush=True)
        return passed

    def __str__(self):
        return "\n".join(f"| {' | '.join(row)} |" for row in self._rows)


def _try_all(table, scratch, pythons, steps, extras):
    trials = Trials(scratch)
    if not table.tried("build the sdist", "", trials.build_sdist, pythons[0]):
        return
    table.tried("the sdist's files", "", contents.check_sdist, scratch, trials.sdist)
    for python in pythons:
        version = scratch.run(python, "--version").split()[1]
        for step, source in (("sdist", trials.sdist), ("git", f"git+{ROOT.as_uri()}")):
            if step in steps:
                table.tried(f"demo from the {step} source", version, trials.demo, python, source)
        if set(steps) <= {"sdist", "git"} or not table.tried("auditwheel", version, trials.build_wheel, python):
            continue
        if "wheel" in steps:
            table.tried("the wheel's files", version, contents.check_wheel, scratch, trials.wheels[python])
            table.tried("demo from the wheel", version, trials.demo, python, trials.wheels[python])
        if "types" in steps:
            table.tried("a user's types", version, trials.types, python)
        for name in extras:
            is_first = python == pythons[0]
            if "extras" in steps and (is_first or name in ("base", "all")):
                table.tried(f"[{name}]", version, trials.extra, python, name)
            if "lowest" in steps and is_first and name not in ("all", *FRAMEWORKS):
                table.tried(f"[{name}] at its lower bounds", version, trials.extra, python, name, lowest=True)


def main():
    arguments, table = _arguments(), _Table()
    pythons = [os.path.abspath(shutil.which(python)) for python in arguments.pythons]
    with tempfile.TemporaryDirectory(prefix="stoker-package-") as folder:
        _try_all(table, Scratch(folder), pythons, arguments.steps, arguments.extras)
    print(table)
    sys.exit(table.has_failed)


if __name__ == "__main__":
    main()
