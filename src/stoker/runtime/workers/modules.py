"""The modules that a process has imported. A worker imports its own copy of each, which can differ."""

from __future__ import annotations

import copy
import functools
import gc
import os
import sys
import sysconfig
from collections.abc import Container, Iterator
from pathlib import PosixPath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

_PLAIN = (bool, int, float, str, type(None), PosixPath)
# Those of libraries that training scripts often change.
_LIBRARY_SETTINGS = {
    "PIL.Image": "MAX_IMAGE_PIXELS",
    "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES",
    "PIL.PngImagePlugin": "MAX_TEXT_CHUNK",
}
_DEEPEST, _WIDEST, _MOST_SEEN = 12, 1024, 100_000


def namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and not name.startswith("__"):
            yield name, object.__getattribute__(module, "__dict__")  # Asking a lazy module would load it.


def users_own() -> Iterator[tuple[str, dict[str, Any]]]:
    """Those that are not installed libraries."""
    for name, namespace in namespaces():
        path = namespace.get("__file__")
        if isinstance(path, str) and is_users_own(path):
            yield name, namespace


def is_users_own(path: str) -> bool:
    return not path.startswith(_libraries()) and "-packages" + os.sep not in path


def held(kinds: tuple[type, ...]) -> Iterator[Any]:
    """The instances of `kinds` that the user's modules hold, also within objects, classes, closures and defaults."""
    own = dict(users_own())
    level = [value for names in own.values() for name, value in names.copy().items() if not name.startswith("__")]
    seen: dict[int, Any] = {}
    for _ in range(_DEEPEST):
        values, level = level, []
        for value in values:
            if type(value) in _PLAIN or id(value) in seen or len(seen) >= _MOST_SEEN:
                continue
            seen[id(value)] = value
            if issubclass(type(value), kinds):
                yield value
            else:
                level += _inside(value, own)


def _inside(value: Any, own: Container[str]) -> list[Any]:
    """Without running any of its code, and without straying into libraries or large data."""
    kind = type(value)
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
    if issubclass(kind, ModuleType) or (issubclass(kind, type) and vars(value).get("__module__") not in own):
        return []
    return [] if kind in (list, tuple, dict, set) and len(value) > _WIDEST else gc.get_referents(value)[: 2 * _WIDEST]


@functools.cache
def _libraries() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), os.path.dirname(sys.modules["stoker"].__file__ or "") + os.sep


class Settings(NamedTuple):
    """The top level of one of the user's modules."""

    plain: dict[str, Any]
    others: list[str]


def settings() -> dict[str, Settings]:
    found = {}
    for module, namespace in users_own():
        values = {name: value for name, value in namespace.copy().items() if not name.startswith("__")}
        plain = {name: value for name, value in values.items() if _is_plain(value)}
        if plain:
            found[module] = Settings(plain, [name for name in values if name not in plain])
    for module, name in _LIBRARY_SETTINGS.items():
        if hasattr(library := sys.modules.get(module), name) and _is_plain(value := getattr(library, name)):
            found[module] = Settings({name: value}, [])
    return found


class Adopter:
    """Gives a worker's modules the plain values that the parent's have, as a fork would."""

    def __init__(self) -> None:
        self._adopted: dict[str, str] = {}

    def adopt(self, given: dict[str, Settings]) -> bool:
        """Returns whether anything has changed."""
        changed = False
        for module, (plain, others) in given.items():
            if module not in sys.modules or self._adopted.get(module) == (text := repr(plain)):
                continue
            self._adopted[module], namespace = text, vars(sys.modules[module])
            # A module that fills in a table or a handle on first use may have a flag for it, which would then lie.
            if any(_is_plain(namespace[name]) != (name in plain) for name in [*plain, *others] if name in namespace):
                continue
            for name, value in plain.items():
                if name not in namespace or repr(namespace[name]) != repr(value):
                    _assign(namespace, name, copy.deepcopy(value))
                    changed = True
        return changed


def _assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    """In place where it can be, since other objects may refer to the same container."""
    old = namespace.get(name)
    if type(old) is type(value) is dict:
        old.clear()
        old.update(value)
    elif type(old) is type(value) is list:
        old[:] = value
    else:
        namespace[name] = value


def _is_plain(value: Any, depth: int = 2) -> bool:
    if type(value) in (tuple, list, dict) and depth and len(value) <= 64:
        return all(_is_plain(item, depth - 1) for item in ([*value, *value.values()] if type(value) is dict else value))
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
