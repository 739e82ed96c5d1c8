"""The trials. Each raises `Failure`, or returns a few words for the table."""

import re
import shutil
from pathlib import Path

from checks.package.environments import PYPROJECT, ROOT, TOOLS, require

EXTRAS = PYPROJECT["project"]["optional-dependencies"]
FRAMEWORKS = ("keras", "lightning", "tensorflow", "torch")
_HERE = Path(__file__).parent
_BESIDE = {"keras": "jax"}  # Keras needs a back end, and leaves the choice of one to its user.
_SILENT = ("nvml", "all")  # Without NVML a report only lacks a line, and `all` has no feature of its own.


class Trials:
    def __init__(self, scratch):
        self._scratch = scratch
        self.sdist, self.wheels = None, {}

    def build_sdist(self, python):
        folder = self._scratch.new_folder("sdist")
        self._scratch.run(TOOLS / "uv", "build", "--sdist", "-p", python, "-o", folder, ROOT)
        (self.sdist,) = folder.glob("*.tar.gz")
        return self.sdist.name

    def build_wheel(self, python):
        run, built, repaired = self._scratch.run, self._scratch.new_folder("built"), self._scratch.new_folder("wheel")
        run(TOOLS / "uv", "build", "--wheel", "-p", python, "-o", built, self.sdist, PATH=self._scratch.toolchain)
        (plain,) = built.glob("*.whl")
        run(TOOLS / "auditwheel", "repair", "-w", repaired, plain)
        (wheel,) = repaired.glob("*.whl")
        tag = re.search(r'"(manylinux\w+)"', run(TOOLS / "auditwheel", "show", wheel))
        require(tag and tag[1] in wheel.name, f"auditwheel does not find {wheel.name} to be manylinux")
        self.wheels[python] = wheel
        return tag[1]

    def demo(self, python, source):
        """Installs as most users do, with the pip that comes with Python."""
        run = self._scratch.run
        with self._scratch.environment(python, pip=True) as programs:
            run(programs / "pip", "install", "--no-cache-dir", "--no-compile", source, PATH=self._scratch.toolchain)
            said = run(programs / "stoker", "demo")
            require("Every record came once" in said, said)
            version = run(programs / "python", "-c", "import importlib.metadata as m; print(m.version('stoker'))")
            said = run(programs / "stoker", "--version")
            require(said == f"stoker {version}", f"version {version} calls itself {said}")
        return said.strip()

    def types(self, python):
        folder = self._scratch.new_folder("types")
        program = shutil.copy(_HERE / "typed_program.py", folder)
        with self._scratch.environment(python) as programs:
            self._scratch.install(programs, self.wheels[python])
            self._scratch.run(TOOLS / "mypy", "--strict", "--python-executable", programs / "python", program)
        return "mypy --strict"

    def extra(self, python, name, *, lowest=False):
        """Uses the extra's feature, or the base's for "base"."""
        wheel, folder = self.wheels[python], self._scratch.new_folder(name)
        wanted = [wheel if name == "base" else f"stoker[{name}] @ {wheel.as_uri()}"]
        if lowest:  # Only requirements on the command line count as direct.
            wanted += [*PYPROJECT["project"]["dependencies"], *EXTRAS.get(name, ())]
            wanted += ["--resolution", "lowest-direct", "--only-binary", ":all:"]
        with self._scratch.environment(python) as programs:
            installed = self._scratch.install(programs, *wanted)
            if name in _BESIDE:
                self._scratch.install(programs, _BESIDE[name])
            for part in _parts(name):
                self._use(programs, folder, "use", part)
        if name != "base" and name not in _SILENT and not lowest:
            with self._scratch.environment(python) as programs:
                self._scratch.install(programs, wheel)
                self._use(programs, folder, "miss", name)
        return _versions(name, installed) + (f"; with {_BESIDE[name]}" if name in _BESIDE else "")

    def _use(self, programs, folder, verb, name):
        program = shutil.copy(_HERE / "uses.py", folder)
        self._scratch.run(ROOT / "tests/loopback-only", programs / "python", program, verb, name, cwd=folder)


def _parts(name):
    return re.fullmatch(r"stoker\[(.*)\]", EXTRAS["all"][0])[1].split(",") if name == "all" else [name]


def _versions(name, installed):
    if name == "all":
        return ", ".join(_parts(name))
    versions = dict(re.findall(r"\+ ([\w.-]+)==(\S+)", installed))
    packages = (re.match(r"[\w.-]+", each)[0] for each in EXTRAS.get(name) or PYPROJECT["project"]["dependencies"])
    return ", ".join(f"{package} {versions[package]}" for package in packages)
