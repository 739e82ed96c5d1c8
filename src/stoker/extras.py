"""Imports an optional package on first use, with an error that names the extra that installs it."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

from stoker.errors import StokerError


class MissingExtra(StokerError, ImportError):
    """It says nothing about the data, so `ignore_errors` does not drop it."""


def is_installed(package: str) -> bool:
    """It imports nothing."""
    if package in sys.modules:
        return sys.modules[package] is not None
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:  # An import hook refuses it.
        return False


def need(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f'{purpose} needs {module.partition(".")[0]} ({error}). Run: pip install "stoker[{extra}]"'
        ) from error
