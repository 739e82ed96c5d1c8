"""The step that `map(transform)` makes, and the draws that it hands to the transform."""

from __future__ import annotations

from typing import Any

import numpy as np

from stoker import _native
from stoker.operators.bucket import Bucket
from stoker.operators.element import RandomMap, UserFunction, key_for_draws
from stoker.operators.expand import Expand
from stoker.operators.group import Batch
from stoker.plan.node import Epochs, Node
from stoker.plan.step import Overrides
from stoker.runtime import exclusive
from stoker.runtime.chunk import Chunk, add_sub_index
from stoker.runtime.frozen import frozen
from stoker.runtime.ragged import Array
from stoker.runtime.run import Context
from stoker.transforms.base import Transform


@frozen
class TransformStep(RandomMap):
    """It is a random stage only if its transform draws."""

    after_batch: bool = False

    @staticmethod
    def after(parent: Node, transform: Transform, given: Overrides) -> TransformStep:
        function = UserFunction(f"map({transform.name})", transform, exclusive.for_function(transform))
        key = key_for_draws(parent, transform.seed) if transform.draws else 0
        regrouping = next((node for node in parent.history() if isinstance(node, Batch | Bucket | Expand)), None)
        return TransformStep(function, given, key, after_batch=isinstance(regrouping, Batch | Bucket))

    @property
    def transform(self) -> Transform:
        transform = self.function.call
        assert isinstance(transform, Transform)
        return transform

    @property
    def epochs(self) -> Epochs | None:
        return self.counter if self.transform.draws else None

    def draws(self, tags: Array) -> Array:
        """An `(n, transform.draws)` array for `n` rows that are single samples."""
        blocks = -(-self.transform.draws // 4)
        words = np.empty((blocks, len(tags), 4), np.uint64)
        tags = np.ascontiguousarray(tags)
        for block in range(blocks):
            _native.row_seeds(tags, _native.mix(self.key, block), words[block])
        rows = words.transpose(1, 0, 2).reshape(len(tags), 4 * blocks)[:, : self.transform.draws]
        draws: Array = (rows >> np.uint64(11)) * 2.0**-53
        return draws

    def draws_within(self, tag: Array, count: int) -> Array:
        """A `(count, transform.draws)` array for one row that is a batch of `count` samples."""
        tags = np.tile(tag, (count, 1))
        add_sub_index(tags, np.arange(count))
        return self.draws(tags)

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        rows = zip(chunk.block.rows(), chunk.tags, self.draws(chunk.tags), strict=True)
        return self.each(self._transformed, chunk, context, list(rows))

    def _transformed(self, row: tuple[Any, Array, Array]) -> Any:
        element, tag, draws = row
        transform = self.transform
        count = transform.count(element, self.after_batch)
        if count is None:
            return transform.sample(element, draws)
        return transform.batch(element, self.draws_within(tag, count))
