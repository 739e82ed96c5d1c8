"""Stoker's own objects, without what cannot change the output."""

from __future__ import annotations

import dataclasses
from typing import Any

from stoker.plan.fingerprint.shape import Shape, Text, record
from stoker.plan.node import Epochs, Node
from stoker.plan.stage import Apply
from stoker.plan.step import Overrides, Step
from stoker.runtime.exclusive import Turnstile
from stoker.runtime.nests import Branch

_HOW_IT_RUNS = (Epochs, Overrides, Turnstile)
# By name, since these classes are on the floor above.
_LABEL_FIELDS = frozenset({("UserFunction", "name"), ("Distribute", "given")})


def own_shape(value: Any) -> Shape | None:
    """None for anything that is not part of a plan."""
    kind = type(value)
    if kind in _HOW_IT_RUNS:
        return Shape("setting")
    if kind is Branch:
        return Shape("branch", [value.kind, *map(_field, value.keys)])
    is_own = str(kind.__module__).startswith("stoker.")
    if not dataclasses.is_dataclass(kind) or not (is_own or issubclass(kind, Node | Step)):
        return None
    parts = {
        field.name: _field(getattr(value, field.name))
        for field in dataclasses.fields(kind)
        if field.compare and (kind.__name__, field.name) not in _LABEL_FIELDS
    }
    if issubclass(kind, Node):
        parts["parents"] = [without_prefetch(parent) for parent in value.parents]
        if kind.__name__ == "Distribute":  # Ranks get positions of a source with an index, and else whole files.
            parts["by position"] = [node.gathers for node in value.walk() if not node.parents]
    return record("fields", parts | {"": kind})._replace(place=None)


def without_prefetch(node: Node) -> Node:
    while isinstance(node, Apply) and type(node.step).__name__ == "Prefetch":
        node = node.parent
    return node


def _field(value: Any) -> Any:
    """A single word is the name of a feature or a mode, even if a folder has that name too."""
    return Text(value) if type(value) is str and value.isidentifier() else value
