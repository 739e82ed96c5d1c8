"""Runs commands and makes empty environments, all in one scratch folder."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TOOLS = Path(sys.executable).parent
# All that a build finds on its PATH: a compiler with its own binutils, and git for the URL.
_TOOLCHAIN = ("c++", "g++", "clang++", "as", "ld", "ar", "ranlib", "strip", "uname", "git")
_SECONDS = 1800


class Failure(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Failure(message)


class Scratch:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self.variables |= {
            "STOKER_CACHE_DIR": str(self.folder / "cache"),
            "ORT_DISABLE_TELEMETRY": "1",
            "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}",
        }
        if links := os.environ.get("PIP_FIND_LINKS"):  # So that uv finds the builds that pip does, as of torch.
            self.variables.setdefault("UV_FIND_LINKS", ",".join(links.split()))
        self.toolchain = self.new_folder("toolchain")
        for name in _TOOLCHAIN:
            if found := shutil.which(name):
                (self.toolchain / name).symlink_to(found)

    def new_folder(self, name):
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.folder))

    def run(self, *command, cwd=None, **variables):
        """Returns what it printed."""
        words = list(map(str, command))
        try:
            done = subprocess.run(
                words,
                cwd=cwd or self.folder,
                env=self.variables | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Failure(str(error)) from error
        require(done.returncode == 0, f"{' '.join(words)}\n{done.stdout[-6000:]}")
        return done.stdout

    @contextlib.contextmanager
    def environment(self, python, *, pip=False):
        """Gives its folder of programs. It is removed afterwards, since a framework takes gigabytes."""
        folder = self.new_folder("environment")
        try:
            self.run(python, "-m", "venv", *([] if pip else ["--without-pip"]), folder)
            yield folder / "bin"
        finally:
            shutil.rmtree(folder)

    def install(self, programs, *arguments):
        """With uv, which unpacks a package once for all environments."""
        pins = self.folder / "pins.txt"
        pins.write_text("\n".join(each for each in PYPROJECT["dependency-groups"]["test"] if "==" in each))
        return self.run(TOOLS / "uv", "pip", "install", "-p", programs / "python", "-c", pins, *arguments)
