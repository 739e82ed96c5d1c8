"""The saved state of a loader, as plain JSON data."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from stoker.core.chunk import DONE, State
from stoker.core.sharding import Shard
from stoker.errors import StateError, later_format
from stoker.loader.data import Data
from stoker.loader.versions import Versions
from stoker.plan.node import Node, reshard_state
from stoker.plan.signature import signature_of

FORMAT = "stoker.state"
VERSION = 2
WHOLE = 10**12
_OPTIONAL = {"objects", "data", "caches"}


class EpochPosition(NamedTuple):
    epoch: int
    cursor: State | None = None  # None at the start of the epoch
    done: int = 0  # parts in WHOLE of the epoch, where its length is known. It only places the progress bar.

    def elements_done(self, length: int) -> int:
        return round(self.done * length / WHOLE)


class Identity(NamedTuple):
    """What a state must agree with."""

    signature: list[str]
    versions: Versions
    planned: Node | None = None
    data: Data | None = None

    def of(self, planned: Node) -> Identity:
        """The identity of the pass that is about to run this plan. Data in memory may differ in each."""
        signature = self.signature if planned is self.planned else signature_of(planned)
        return Identity(signature, self.versions, planned, Data(planned))


def save(place: EpochPosition, identity: Identity, shard: Shard) -> dict[str, Any]:
    body = {"epoch": place.epoch, "rank": shard.rank, "world_size": shard.world, "pipeline": identity.signature}
    body |= {"cursor": place.cursor, "done": place.done} | identity.versions.saved()
    if place.cursor and identity.data:  # At the start of an epoch, any rows in any order come once each.
        body |= identity.data.saved()
    text = _canonical(body)
    return {"format": FORMAT, "version": VERSION, **json.loads(text), "checksum": zlib.crc32(text.encode())}


def load(given: Any, identity: Identity, root: Node, pass_seed_of: Callable[[int], int]) -> EpochPosition:
    """Reads one state, or a list of every rank's, which can be from a world of another size."""
    states = [_checked(state) for state in (given if isinstance(given, list | tuple) else [given])]
    shard = root.traits.own_shard
    if not states:
        raise StateError("The list of states is empty. Pass the state of every rank.")
    for state in states:  # At the same world size a rank needs only its own, and others may have other seeds.
        if not root.traits.shard or state["world_size"] != shard.world or state["rank"] == shard.rank:
            _check_pipeline(state, identity)
    if not root.traits.shard and all(state | {"caches": None} == states[0] | {"caches": None} for state in states):
        states = states[:1]
    if not isinstance(given, list | tuple) and (states[0]["rank"], states[0]["world_size"]) == shard:
        return _place(states[0], identity)
    states = _every_rank(states, shard)
    if len(states) == shard.world:
        return _place(states[shard.rank], identity)
    epoch = min(state["epoch"] for state in states)
    for state in states:
        if state["epoch"] > epoch and (state["epoch"] > epoch + 1 or state["cursor"]):
            raise StateError(
                f"Rank {state['rank']} was in epoch {state['epoch']} while another was still in epoch {epoch}. "
                "To change the world size, save every rank's state at the same step."
            )
    _take_up([state for state in states if state["cursor"]], identity)
    cursors = [state["cursor"] if state["epoch"] == epoch else DONE for state in states]
    done = sum(state["done"] if state["epoch"] == epoch else WHOLE for state in states) // len(states)
    return EpochPosition(
        epoch, reshard_state(root, cursors, shard, pass_seed_of(epoch)).state if any(cursors) else None, done
    )


def _take_up(states: list[State], identity: Identity) -> None:
    """Checks the data against states from the middle of an epoch, and has each cache hold what it held then."""
    if identity.data and states:
        for state in states:
            identity.data.check(state)
        identity.data.restore(states[0])


def _place(state: State, identity: Identity) -> EpochPosition:
    _take_up([state] if state["cursor"] else [], identity)
    return EpochPosition(state["epoch"], state["cursor"], state["done"])


def _every_rank(states: list[State], shard: Shard) -> list[State]:
    worlds = sorted({state["world_size"] for state in states})
    if len(worlds) > 1:
        raise StateError(f"The states are from runs of different world sizes, {worlds}. Pass those of one run.")
    ranks = Counter(state["rank"] for state in states)
    if missing := list(islice((rank for rank in range(worlds[0]) if rank not in ranks), 9)):
        raise StateError(
            f"This is rank {shard.rank} of {shard.world}, and the states are from a world of {worlds[0]} but lack "
            f"rank {', '.join(map(str, missing[:8]))}{' and others' if missing[8:] else ''}. "
            "Pass a list of every rank's state."
        )
    if len(states) > worlds[0]:
        raise StateError(f"The list has several states of rank {ranks.most_common(1)[0][0]}. Pass one for each rank.")
    return sorted(states, key=lambda state: state["rank"])


def _checked(state: Any) -> State:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise StateError("This is not a loader's state. Pass what `loader.state_dict()` returned.")
    if isinstance(version := state.get("version"), int) and version > VERSION:
        raise StateError(later_format("The state", version, VERSION, "start a fresh epoch with set_epoch()"))
    try:
        keys = ["epoch", "rank", "world_size", "pipeline", "cursor", "done", *(_OPTIONAL & state.keys())]
        text = _canonical({key: state[key] for key in keys})
    except (KeyError, TypeError, ValueError):
        text = ""
    if version not in range(1, VERSION + 1) or not text or zlib.crc32(text.encode()) != state.get("checksum"):
        raise StateError("The state is damaged or was edited: its checksum does not match. Use an earlier one.")
    body: State = json.loads(text)
    return body


def _check_pipeline(body: State, identity: Identity) -> None:
    identity.versions.check(body)
    for saved, current in zip_longest(body["pipeline"], identity.signature, fillvalue="nothing more"):
        if saved != current:
            raise StateError(
                f"The state is from another pipeline or other data: it has {saved} where this one has {current}. "
                "Rebuild the pipeline as it was, or start a fresh epoch with set_epoch()."
            )


def _canonical(body: dict[str, Any]) -> str:
    return json.dumps(body, sort_keys=True)
