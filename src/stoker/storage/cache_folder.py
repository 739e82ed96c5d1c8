"""Where Stoker keeps what it can rebuild."""

from __future__ import annotations

import os


def cache_folder(purpose: str) -> str:
    root = os.environ.get("STOKER_CACHE_DIR")
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("stoker")
    return os.path.join(root, purpose)
