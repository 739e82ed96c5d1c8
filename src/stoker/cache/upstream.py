"""The pipeline before a cache, in the forms that running it needs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable

from stoker import _native, executors
from stoker.cache.recording import Address, recorded, runs_users_code
from stoker.core.chunk import PASS_SEED, Chunk
from stoker.core.ragged import Array
from stoker.operators.distribute import Distribute
from stoker.operators.element import Map
from stoker.operators.generator import FromGenerator
from stoker.plan.node import Node, Scope
from stoker.plan.signature import signature_of
from stoker.plan.stage import Apply
from stoker.plan.tree import rewritten
from stoker.planner.passes import plan
from stoker.planner.pick_rows_first import pick_rows_first
from stoker.planner.split_between_ranks import for_cache, pushed
from stoker.runtime.context import Context
from stoker.runtime.usercode.turnstile import Turnstile

NewScope = Callable[[bool], Scope]  # for work outside any pass. It is told whether to start no threads.

FIRST_PASS_SEED = _native.mix(0, 0)  # that of epoch 0


def uneven(root: Node) -> Node:
    """Removes `even=`. Ranks' steps are evened out at the end of the whole pipeline, so no padding is cached."""

    def strip(node: Node) -> Node:
        if isinstance(node, Distribute):
            return for_cache(node, root)
        return dataclasses.replace(node, even=None) if getattr(node, "even", None) else node  # type: ignore[call-arg]

    return rewritten(root, strip)


def _set_up_anew(node: Node) -> Node:
    """Has a map's `setup=` run again. What threads have kept may be older than the key, or have opened files unseen."""
    if not (isinstance(node, Apply) and isinstance(step := node.step, Map) and step.function.setup):
        return node
    function = dataclasses.replace(step.function, turnstile=Turnstile(step.function.turnstile.subject))
    return dataclasses.replace(node, step=dataclasses.replace(step, function=function))


class Upstream:
    def __init__(self, written: Node, address: Address) -> None:
        self.written, self.address = rewritten(uneven(written), _set_up_anew), address
        self.node = pick_rows_first(pushed(self.written))
        first = self.node
        while first.traits.row_by_row:
            first = first.parent
        # Its stages count through positions, so it can start anywhere, and a failure moves no other row.
        self.positional = first.traits.gathers and not self.node.traits.has_inline

    def __reduce__(self) -> tuple[type, tuple[Node, Address]]:
        return Upstream, (self.written, self.address)

    @functools.cached_property
    def planned(self) -> Node:
        return recorded(plan(self.written), self.address)

    @functools.cached_property
    def signature(self) -> str:
        return ".".join(signature_of(self.planned, rows_pinned=True))

    @functools.cached_property
    def checksum(self) -> int:
        """Tells apart plans with one key whose states differ, as those of a reader do with and without an index."""
        return zlib.crc32(self.signature.encode(errors="surrogatepass"))

    @functools.cached_property
    def runs_users_code(self) -> bool:
        return any(map(runs_users_code, self.planned.walk()))

    @property
    def replays(self) -> bool:
        return any(isinstance(node, FromGenerator) for node in self.written.walk())

    def needs_workers(self, executor: str | None) -> bool:
        """Whether, with this setting of the loader, some function must not run on a thread of this process."""
        given = [node.step.traits.overrides for node in self.node.walk() if isinstance(node, Apply)]
        return executor in executors.REMOTE or any(own.isolated or own.executor in executors.REMOTE for own in given)

    def gather(self, tags: Array, context: Context) -> Chunk:
        """Computes rows of a positional pipeline. They keep these tags."""
        own = tags.copy()
        own[:, PASS_SEED] = FIRST_PASS_SEED
        # These rows are not kept, but a function may keep what it has opened for them.
        with self.address.recorded() if self.runs_users_code else contextlib.nullcontext():
            chunk = self.node.gather(own, context.undivided())
        return Chunk(chunk.block, tags, chunk.failures)
