"""`even=` where counts are unknown: the ranks vote before each step on whether the pass goes on."""

from __future__ import annotations

import dataclasses

from stoker.errors import PipelineError, WorkerError
from stoker.machine import ranks
from stoker.machine.votes import Ballot, vote
from stoker.plan.node import Node, Scope
from stoker.plan.stage import Stage
from stoker.runtime.chunk import PADDING, SPLIT, Chunk, State
from stoker.runtime.cursor import Cursor
from stoker.runtime.frozen import frozen


@frozen
class Agree(Node):
    """Asks the other ranks before each element. It runs on the consumer's thread, where the order of its
    collective calls and the trainer's is the same on every rank."""

    even: str

    def label(self) -> str:
        return f"even={self.even!r}: agree with the other ranks at each step"

    def signature(self, rows_pinned: bool) -> str | None:
        return None

    @property
    def inline(self) -> bool:
        return True

    def lowered(self, batch_size: int) -> Node:
        return dataclasses.replace(self, parents=(Stage(self.parents, ()),))

    def open(self, scope: Scope, state: State | None) -> Cursor:
        world = self.own_share().world
        if world > 1 and not ((group := ranks.torch_group()) and group.world_size == world):
            raise PipelineError(
                f"even={self.even!r} needs each rank's count of elements, which is unknown for a stream or after "
                f"a filter, or else a torch process group of {world} ranks to agree through, and there is none. "
                "Call torch.distributed.init_process_group() first, or give the reader index= and drop the filter, "
                "or use repeat() and a fixed number of steps."
            )
        scope = scope.child()
        return _Agreeing(self.even, scope, scope.open(self.parent, state), world)


class _Agreeing(Cursor):
    def __init__(self, even: str, scope: Scope, source: Cursor, world: int) -> None:
        self._even, self._scope, self._source, self._world = even, scope, source, world

    def _next(self, most: int) -> Chunk | None:
        try:
            chunk = self._source.read(1)
        except Exception:
            vote(Ballot(failed=True), self._world)  # Or the others would wait for this rank for ever.
            raise
        failed = bool(chunk and chunk.failures)
        real = chunk is not None and chunk.tags.item(0, SPLIT) != PADDING
        any_real, any_empty, any_failed = vote(Ballot(real, chunk is None, failed), self._world)
        if failed:
            return chunk
        if any_failed:
            raise WorkerError("The input of another rank has failed. Its own error says why.")
        if any_real and not any_empty:
            return chunk
        if any_real and self._even == "pad":
            raise WorkerError('even="pad" found no element to pad with on some rank. Check its filters and its data.')
        self._scope.lifetime.stop()
        return None
