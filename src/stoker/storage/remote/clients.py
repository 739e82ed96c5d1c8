"""Makes the store for a URL. Calls with the same settings share one, with its connections and its credentials."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any

from stoker.errors import StokerError
from stoker.storage.remote import faults
from stoker.storage.remote.fsspec_store import FsspecStore
from stoker.storage.remote.obstore_store import SERVICES, ObjectStore
from stoker.storage.remote.store import Store
from stoker.storage.urls import Parts

_KEPT = 16
_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "STORAGE_EMULATOR_HOST", "HOME")
_recent: list[tuple[object, Store]] = []
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def connect(parts: Parts, options: Mapping[str, Any]) -> Store:
    environment = {name: os.environ[name] for name in os.environ if name.startswith(_VARIABLES)}
    settings = (parts._replace(path="", query="" if parts.is_web else parts.query), options, environment)
    with _lock:
        if store := next((store for known, store in _recent if known == settings), None):
            return store
        try:
            store = (ObjectStore if parts.scheme in SERVICES else FsspecStore)(parts, options)
        except StokerError:
            raise
        except Exception as error:
            fault = faults.of_any(error, parts, options)
        else:
            _recent[:] = [*_recent[1 - _KEPT :], (settings, store)]
            return store
    raise fault.error(parts, "reached")
