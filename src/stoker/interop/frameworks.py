"""Imports a framework, or says which ones are there."""

from __future__ import annotations

import importlib.util
from typing import Any

from stoker.extras import MissingExtra, need

_FRAMEWORKS = ("torch", "jax", "keras", "tensorflow", "lightning")


def framework(module: str, purpose: str) -> Any:
    name = module.partition(".")[0]
    try:
        return need(module, name, purpose)
    except MissingExtra as error:
        there = [other for other in _FRAMEWORKS if other != name and importlib.util.find_spec(other)]
        raise MissingExtra(f"{error}\nInstalled here: {', '.join(there) or 'no other framework'}.") from error.__cause__
