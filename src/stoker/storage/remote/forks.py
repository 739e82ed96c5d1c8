"""Keeps obstore usable in a forked process, such as a DataLoader's worker.

Its extension starts threads once for the life of the library, and a fork has none of them, so every request would
hang. A copy of the library's file is another library to the system, and starts threads of its own.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import shutil
import sys
import threading
from typing import Any

from stoker.errors import StorageError
from stoker.extras import need
from stoker.machine import linux

_EXTENSION = "obstore._obstore"
_lock = threading.Lock()
_is_inherited = False
outlived: list[object] = []  # What the parent made. Freeing it could wait for a lock that a lost thread holds.


def _note_fork() -> None:
    global _lock, _is_inherited
    _lock, _is_inherited = threading.Lock(), _EXTENSION in sys.modules


os.register_at_fork(after_in_child=_note_fork)


def obstore(purpose: str) -> Any:
    """The module `obstore.store`, in a form that works in this process."""
    global _is_inherited
    with _lock:
        if _is_inherited:
            try:
                _load_copy()
            except (ImportError, OSError) as error:
                raise StorageError(
                    f"{purpose} does not work in a forked process here ({error}). Start it afresh, as with "
                    'DataLoader(multiprocessing_context="spawn"), or use no DataLoader workers.'
                ) from error
            _is_inherited = False
        return need("obstore.store", "cloud", purpose)


def _load_copy() -> None:
    descriptor = linux.shared_memory("obstore")  # It stays open, so that no later copy gets the same path.
    if descriptor is None:
        raise OSError("this system has no files in memory")
    path = linux.path_of(descriptor)
    shutil.copyfile(str(sys.modules[_EXTENSION].__file__), path)
    loader = importlib.machinery.ExtensionFileLoader(_EXTENSION, path)
    spec = importlib.machinery.ModuleSpec(_EXTENSION, loader, origin=path)
    spec.has_location = True
    inherited = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "obstore"}
    outlived.append(inherited)
    try:
        sys.modules[_EXTENSION] = extension = importlib.util.module_from_spec(spec)
        loader.exec_module(extension)
    except BaseException:
        sys.modules.update(inherited)
        raise
