"""The saved state of a loader, as plain JSON data."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from stoker.errors import StateError
from stoker.runtime.chunk import State

FORMAT = "stoker.state"
VERSION = 1


class Place(NamedTuple):
    epoch: int
    cursor: State | None = None  # None at the start of the epoch


def save(place: Place, signature: list[str]) -> dict[str, Any]:
    body = {"epoch": place.epoch, "pipeline": signature, "cursor": place.cursor}
    text = _canonical(body)
    return {"format": FORMAT, "version": VERSION, **json.loads(text), "checksum": zlib.crc32(text.encode())}


def load(state: Any, signature: list[str]) -> Place:
    if isinstance(state, list | tuple):
        if len(state) != 1:
            raise StateError(f"This pipeline runs on one rank, but {len(state)} states were given. Pass its own.")
        state = state[0]
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise StateError("This is not a loader's state. Pass what `loader.state_dict()` returned.")
    if state.get("version") != VERSION:
        raise StateError(
            f"The state has format version {state.get('version')!r}, and this release reads version {VERSION}. "
            "Upgrade Stoker."
        )
    try:
        text = _canonical({key: state[key] for key in ("epoch", "pipeline", "cursor")})
    except (KeyError, TypeError, ValueError):
        text = ""
    if not text or zlib.crc32(text.encode()) != state.get("checksum"):
        raise StateError("The state is damaged or was edited: its checksum does not match. Use an earlier one.")
    body = json.loads(text)
    for saved, current in zip_longest(body["pipeline"], signature, fillvalue="nothing more"):
        if saved != current:
            raise StateError(
                f"The state is from another pipeline or other data: it has {saved} where this one has {current}. "
                "Rebuild the pipeline as it was, or start a fresh epoch with set_epoch()."
            )
    return Place(body["epoch"], body["cursor"])


def _canonical(body: dict[str, Any]) -> str:
    return json.dumps(body, sort_keys=True)
