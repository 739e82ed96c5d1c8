"""Builds the extension with a sanitizer, apart from the one that is installed, and runs Python with it."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "fuzz"


class Build(NamedTuple):
    name: str
    flags: str

    def make(self):
        import nanobind

        folder = FOLDER / self.name
        settings = {
            "CMAKE_BUILD_TYPE": "Sanitized",
            "CMAKE_CXX_COMPILER": "clang++",
            "CMAKE_CXX_FLAGS": f"-O1 -gline-tables-only -fno-omit-frame-pointer {self.flags}",
            "Python_EXECUTABLE": sys.executable,
            "nanobind_DIR": nanobind.cmake_dir(),
        }
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        for command in (
            [
                "cmake",
                "-S",
                ROOT,
                "-B",
                folder,
                "-G",
                "Ninja",
                *(f"-D{key}={value}" for key, value in settings.items()),
            ],
            ["cmake", "--build", folder, "--parallel", str(os.cpu_count())],
        ):
            done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
            if done.returncode:
                sys.exit(f"{done.stdout}\nThe {self.name} build failed. It needs clang and its sanitizer runtimes.")

    def install(self):
        """Makes this process use the build as `stoker._native`."""
        assert "stoker" not in sys.modules
        (path,) = (FOLDER / self.name).glob("_native*.so")
        spec = importlib.util.spec_from_file_location("stoker._native", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


# atheris brings the runtime, which lacks the checks of C++ types.
ADDRESS = Build(
    "address",
    "-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=vptr,function -fno-sanitize-recover=all "
    "-D_GLIBCXX_ASSERTIONS -DSTOKER_FENCED",
)
THREAD = Build("thread", "-fsanitize=thread")
