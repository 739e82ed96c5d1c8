"""Rows whose images already lie side by side, so that a batch of them is a slice and not a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker import _native
from stoker.operators.collate import collate
from stoker.runtime import nests, ragged
from stoker.runtime.chunk import Block, Columns, Index, Rows
from stoker.runtime.ragged import Array
from stoker.transforms import fields
from stoker.transforms.fields import Path


class _Stacked(Columns):
    """It keeps its rows as well, since from columns a `collate_fn` would get NumPy's numbers for Python's."""

    def __init__(self, layout: nests.Layout, leaves: list[Any], items: list[Any]) -> None:
        super().__init__(layout, leaves)
        self.items = items

    def take(self, index: Index) -> Block:
        if not isinstance(index, slice):
            return Rows(self.items).take(index)
        return _Stacked(self.layout, [leaf[index] for leaf in self.leaves], self.items[index])

    def rows(self) -> list[Any]:
        return self.items

    def join(self, others: Sequence[Block]) -> Block:
        return Block.join(self, others)


def stacked(elements: list[Any], path: Path, images: Array, pool: _native.Pool) -> Block | None:
    """The elements as columns, with `images` as the one at `path`. Images that lie elsewhere are copied there.

    It is None unless the elements are so alike that any slice of the columns is what stacking those rows would give.
    """
    forms = set()
    for element in elements:
        layout, leaves = nests.flatten(element)
        forms.add((layout, *map(_form, leaves)))
    if len(forms) > 1 or None in forms.pop():
        return None
    for row, element in enumerate(elements):
        if (image := fields.get(element, path)).base is not images:
            images[row] = image
    others = collate([fields.put(element, path, 0) for element in elements], pool)
    return _Stacked(*nests.flatten(fields.put(others, path, images)), elements)


def _form(leaf: Any) -> object:
    """Equal for values that stack to one type and shape, and None where that is hard to tell."""
    if type(leaf) is np.ndarray:
        return (leaf.dtype, None, leaf.shape[1:]) if ragged.is_row(leaf) else (leaf.dtype, leaf.shape)
    if type(leaf) is int:
        return int if -(2**63) <= leaf < 2**63 else None
    return type(leaf) if isinstance(leaf, float | bool | str | bytes | np.number | np.bool_ | None) else None
