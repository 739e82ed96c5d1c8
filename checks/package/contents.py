"""Compares what a wheel and a source distribution hold with what git tracks."""

import tarfile
import zipfile

from checks.package.environments import ROOT, require

_SOURCES = ("src", "native", "CMakeLists.txt", "pyproject.toml", "README.md", "LICENSE")


def check_sdist(scratch, path):
    with tarfile.open(path) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    _same(names, {*_tracked(scratch, *_SOURCES), "PKG-INFO"})
    return f"{len(names)} files, {path.stat().st_size // 1000} kB"


def check_wheel(scratch, path):
    with zipfile.ZipFile(path) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    extensions = {name for name in names if name.startswith("stoker/_native.") and name.endswith(".so")}
    about = {name for name in names if ".dist-info/" in name}
    require(len(extensions) == 1, f"it has {len(extensions)} extension modules")
    require(any(name.endswith("/licenses/LICENSE") for name in about), "it has no licence")
    require({"stoker/py.typed", "stoker/_native.pyi"} <= names, "it lacks py.typed or the extension's stubs")
    _same(names - extensions - about, {name.removeprefix("src/") for name in _tracked(scratch, "src")})
    return f"{len(names)} files, {path.stat().st_size // 1000} kB"


def _tracked(scratch, *paths):
    return scratch.run("git", "ls-files", *paths, cwd=ROOT).splitlines()


def _same(found, wanted):
    require(found == wanted, f"it lacks {sorted(wanted - found)}, and should not have {sorted(found - wanted)}")
