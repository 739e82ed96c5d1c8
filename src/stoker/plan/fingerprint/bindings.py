"""Notices when a name that went into a key is given another value, as when a notebook's cell is run again.

Computing the key anew would not do: it is slow, and it would change with every counter that the pipeline keeps.
So what the code itself assigns is not watched, and neither is what changes inside a list or an array.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from types import CellType, FunctionType
from typing import Any

from stoker.plan.fingerprint.bytecode import names_in
from stoker.plan.fingerprint.code import MISSING, namespace_of, stored
from stoker.plan.fingerprint.libraries import release_of

_MOST_WATCHED = 10_000  # Beyond that they are the rows of a dataset, and not settings.


class Bindings:
    def __init__(self, values: list[Any]) -> None:
        """`values` are all that went into the key."""
        self._held: list[tuple[Callable[[], Any], Any]] = []
        functions = [v for v in values if type(v) is FunctionType and not release_of(v.__globals__.get("__name__"))]
        codes = {function.__code__ for function in functions}
        self._assigned = {name for code in codes for name in names_in(code).assigned}
        for function in functions:
            self._watch_variables(function)
        keys = {text for code in codes for text in names_in(code).keys} - self._assigned
        attributes = {name for code in codes for use in names_in(code).uses for name in use.attributes}
        is_users = functools.cache(lambda module: not release_of(module))
        for value in values:
            if len(self._held) > _MOST_WATCHED:
                break
            if type(value) is dict:
                for key in keys & value.keys():
                    self._watch(functools.partial(value.get, key, MISSING))
            elif is_users(str(type(value).__module__)):
                for attribute in attributes.intersection(namespace_of(value)):
                    self._watch_attributes(value, [attribute])

    def changed(self) -> bool:
        return any(read() is not value for read, value in self._held)

    def _watch(self, read: Callable[[], Any]) -> Any:
        self._held.append((read, value := read()))
        return value

    def _watch_variables(self, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for use in names_in(function.__code__).uses:
            if use.name in self._assigned:
                continue
            if use.is_global:
                value = self._watch(functools.partial(function.__globals__.get, use.name, MISSING))
                self._watch_attributes(value, use.attributes)
            elif use.name in cells:
                self._watch_attributes(self._watch(functools.partial(_contents, cells[use.name])), use.attributes)

    def _watch_attributes(self, owner: Any, attributes: Iterable[str]) -> None:
        for attribute in attributes:
            if attribute in self._assigned or not (namespace := _holder(owner, attribute)):
                return
            owner = self._watch(functools.partial(namespace.get, attribute, MISSING))


def _holder(owner: Any, attribute: str) -> Any:
    """The live mapping that holds an attribute which is the user's, or None."""
    if issubclass(type(owner), type):
        return None if release_of(owner.__module__) else vars(owner)
    return None if stored(owner, attribute) is MISSING else object.__getattribute__(owner, "__dict__")


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # It has no value yet.
        return cell.cell_contents
    return MISSING
