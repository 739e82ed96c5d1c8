"""Saved state. One that loads must resume where it was saved, unless the target has mended its checksum."""

import json
import zlib

from tfrecord_kit import framed, numbered

import stoker
from checks.fuzz.kit import by_kind, forged, kind_of, loader, saved

WORDS = [b"null", b"true", b"[]", b"{}", b"-1", b"1.5", b"NaN", b'"objects": ', b"9223372036854775807"]
DATASET = stoker.read_tfrecord(saved("x", framed(numbered([3, 4, 5] * 2))), parse=False)

with loader(DATASET) as _running:
    _, STATE, *REST = next(_pass := iter(_running)), _running.state_dict(), *_pass


def seeds():
    texts = [json.dumps(state).encode() for state in (STATE, [STATE], [STATE, STATE | {"rank": 1, "world_size": 2}])]
    return by_kind(texts, texts[:1])


def _resumed(state):
    with loader(DATASET) as running:
        running.load_state_dict(state)
        return list(running)


def run(data):
    mend, data = kind_of(data, 2)
    try:
        state = json.loads(data)
    except (ValueError, RecursionError):
        return
    if not mend:
        assert _resumed(state) == REST
        return
    with forged():
        body = {key: value for key, value in state.items() if key not in ("format", "version", "checksum")}
        _resumed(state | {"checksum": zlib.crc32(json.dumps(body, sort_keys=True).encode())})
