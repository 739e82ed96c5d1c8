"""The modules that a process has imported. A worker imports its own copy of each, which can differ."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_PLAIN = (bool, int, float, str, type(None))


def namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and not name.startswith("__"):
            yield name, object.__getattribute__(module, "__dict__")  # Asking a lazy module would load it.


def users_own() -> Iterator[tuple[str, dict[str, Any]]]:
    """Those that are not installed libraries."""
    for name, namespace in namespaces():
        path = namespace.get("__file__")
        if isinstance(path, str) and not path.startswith(_libraries()) and "-packages" + os.sep not in path:
            yield name, namespace


@functools.cache
def _libraries() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), os.path.dirname(sys.modules["stoker"].__file__ or "") + os.sep


def settings() -> dict[str, str]:
    """The plain public values in the user's modules, by name."""
    return {
        f"{module}.{name}": repr(value)
        for module, namespace in users_own()
        for name, value in namespace.copy().items()
        if not name.startswith("_") and _is_plain(value)
    }


def _is_plain(value: Any, depth: int = 2) -> bool:
    if type(value) in (tuple, list, dict) and depth and len(value) <= 64:
        return all(_is_plain(item, depth - 1) for item in (value.values() if type(value) is dict else value))
    return type(value) in _PLAIN


class Imports:
    """Notices a module that has been reloaded or replaced, as in a notebook."""

    def __init__(self) -> None:
        self._specs: dict[str, Any] = {}

    def changed(self) -> bool:
        specs = {name: spec for name, namespace in namespaces() if (spec := namespace.get("__spec__")) is not None}
        changed = any(self._specs.get(name, spec) is not spec for name, spec in specs.items())
        self._specs.update(specs)
        return changed
