"""Finds the objects that URLs name, each with the version that it has now."""

from __future__ import annotations

import re
from collections.abc import Callable

from stoker.errors import StorageError
from stoker.extras import need
from stoker.storage.remote import loop
from stoker.storage.remote.store import Listing, Store
from stoker.storage.urls import Access, Parts, Url

_WILDCARD = re.compile(r"[*?\[]")


def match_all(patterns: list[Parts], access: Access, is_data: Callable[[str], bool]) -> list[list[Url]]:
    """What each pattern matches, sorted. All are looked up at once, since a brace range can name thousands."""
    work = [(access.store(parts), parts) for parts in patterns]
    matches = loop.raising(loop.wait(loop.submit(loop.each(work, lambda pair: _match(pair[0], pair[1], is_data)))))
    return [
        [Url(parts._replace(path=path), access, stamp) for path, stamp in found]
        for parts, found in zip(patterns, matches, strict=True)
    ]


def look_up(parts: Parts, access: Access) -> Url:
    if stamp := loop.wait(loop.submit(access.store(parts).stamp(parts))):
        return Url(parts, access, stamp)
    raise _absent(parts)


def _absent(parts: Parts) -> StorageError:
    return StorageError(f"{parts.name}: there is no such object (404 Not Found). Check the URL.")


async def _match(store: Store, parts: Parts, is_data: Callable[[str], bool]) -> Listing:
    wildcard = _WILDCARD.search(parts.path)
    if parts.is_web and "*" in parts.path:
        raise StorageError(f"{parts.name}: a web server cannot be listed. Name the files, as in a-{{000..099}}.tar.")
    is_name = parts.is_web or not (wildcard or parts.name.endswith("/"))
    if is_name and (stamp := await store.stamp(parts)):
        return [(parts.path, stamp)]
    if parts.is_web:
        raise _absent(parts)
    folder = (parts.path[: wildcard.start()].rpartition("/")[0] if wildcard else parts.path).rstrip("/")
    rest = parts.path[len(folder) :].lstrip("/")
    listed = sorted(
        dict(await store.list(parts._replace(path=folder), deep=not rest or "/" in rest or "**" in rest)).items()
    )
    # Tools make a folder visible as an empty object of its name.
    folders = {folder} | {path[: slash.start()] for path, _ in listed for slash in re.finditer("/", path)}
    named = {
        path[len(folder) :].lstrip("/"): (path, stamp) for path, stamp in listed if stamp.size or path not in folders
    }
    if rest in named:  # Its name only looks like a pattern.
        return [named[rest]]
    pattern = re.compile(need("fsspec.utils", "cloud", "Matching URLs").glob_translate(rest or "**"))
    spelled = rest.split("/")

    def is_wanted(name: str) -> bool:
        hidden = name.startswith(".") and not any(part.startswith(".") for part in spelled)
        return name in spelled or (is_data(name) and not hidden and not name.endswith("_$folder$"))

    if found := [
        entry for name, entry in named.items() if pattern.match(name) and all(map(is_wanted, name.split("/")))
    ]:
        return found
    names = list(named)
    some = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    beside = f": {parts._replace(path=folder).name} holds {some}" if names else ""
    raise StorageError(f"{parts.name}: no object matches. Check the URL{beside}.")
