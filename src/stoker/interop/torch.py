"""A pipeline as an `IterableDataset` of tensors."""

from __future__ import annotations

import dataclasses
import multiprocessing
import multiprocessing.context
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.interop.frameworks import framework
from stoker.interop.torch_worker import WorkerPass, refuse_inherited_ray, resumed_place
from stoker.loader import steering
from stoker.loader.board import Board
from stoker.loader.iterator import Pass
from stoker.loader.loader import Loader
from stoker.loader.shared import SharedLoader
from stoker.loader.state import Place
from stoker.operators.distribute import Distribute
from stoker.plan.node import Node, rewritten
from stoker.runtime import nests, registries
from stoker.runtime.ragged import RaggedArray
from stoker.runtime.run import Settings
from stoker.runtime.workers import packing

torch = framework("torch", "to_torch()")
_IterableDataset: Any = torch.utils.data.IterableDataset


def to_torch(node: Node, loader: Loader) -> TorchDataset:
    loader.close()
    return TorchDataset(node, steering.settings_of(loader), Board(Place(0)))


class TorchDataset(_IterableDataset):  # type: ignore[misc]
    def __init__(self, node: Node, settings: Settings, board: Board, ranked: Node | None = None) -> None:
        self.loader: Loader = SharedLoader(node, settings, board, _trainer)
        self._node, self._board = node, board
        self._ranked = {os.getpid(): ranked}  # It does not hold in the workers that a spawned rank forks.
        self._start = Place(0)  # of the latest pass in this process
        self._before_each: Callable[[int], None] | None = None  # is told how many elements the pass has given
        # In a worker:
        self._rounds = 0
        self._pass: WorkerPass | None = None
        self._resumed: Any = None

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            self._start = steering.next_place(self.loader)
            return self._elements(iter(self.loader))
        settings = steering.settings_of(self.loader)
        if os.getpid() not in self._ranked:
            refuse_inherited_ray(self._node, settings)
        self._rounds += 1
        resumed, self._resumed = self._resumed, None
        name = f"{worker.seed - worker.id} {worker.num_workers} {self._rounds}"
        place = resumed and resumed_place(resumed, worker.id, worker.num_workers)
        start = self._board.join(_trainer(), name, worker.id, place)
        self._pass = WorkerPass(start, worker.id, worker.num_workers, resumed)
        node = self._ranked.get(os.getpid()) or self._node
        return map(_tensors, self._pass.elements(node, settings))

    def _elements(self, elements: Pass) -> Iterator[Any]:
        for given, element in enumerate(elements, 1):
            yield _tensors(element)
            if self._before_each:
                self._before_each(given)

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next pass, for persistent workers too."""
        self.loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The loader's state. In a worker it is that worker's, as torchdata's StatefulDataLoader collects them."""
        return self._pass.state_dict() if self._pass else self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        if worker := torch.utils.data.get_worker_info():
            resumed_place(state, worker.id, worker.num_workers)
            self._resumed = state
        else:
            self.loader.load_state_dict(state)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker has no process group to find its rank from, but a spawned rank must find its own."""
        spawning = multiprocessing.context.get_spawning_popen() is not None
        ranked = rewritten(self._node.pinned(), _with_rank) if spawning else None
        contents = (self._node, steering.settings_of(self.loader), ranked, registries.copied() if spawning else None)
        parts, _ = packing.pack(contents, packing.Table(), (Node,))
        return _unpickled, ([bytearray(part) for part in parts], self._board)


def _with_rank(node: Node) -> Node:
    return dataclasses.replace(node, given=node.found) if isinstance(node, Distribute) else node


def _unpickled(parts: list[Any], board: Board) -> TorchDataset:
    (node, settings, ranked, tables), _ = packing.unpack(parts, packing.Table())
    if tables is not None:
        registries.adopt(tables)
    return TorchDataset(node, settings, board, ranked)


def _trainer() -> int:
    """The process that the batches are for."""
    parent = multiprocessing.parent_process() if torch.utils.data.get_worker_info() else None
    return parent.pid if parent and parent.pid else os.getpid()


def _tensors(element: Any) -> Any:
    layout, leaves = nests.flatten(element)
    return layout.build([_tensor(leaf) for leaf in leaves])


def _tensor(leaf: Any) -> Any:
    if isinstance(leaf, RaggedArray) and isinstance(leaf.values, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.nested.nested_tensor_from_jagged(_tensor(leaf.values), _tensor(leaf.offsets))
    if not isinstance(leaf, np.ndarray | np.generic):
        return leaf
    array = np.asarray(leaf)
    if array.dtype.kind in "OSUT":
        return array.tolist()
    if array.dtype.kind not in "biufc":
        is_bfloat = array.dtype.kind == "V" and array.dtype.name == "bfloat16"
        return _tensor(array.view(np.int16)).view(torch.bfloat16) if is_bfloat else leaf
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.writeable and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
