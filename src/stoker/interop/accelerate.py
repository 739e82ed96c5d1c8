"""Follows a DataLoader that Accelerate has prepared, as the Trainer of Transformers does with all of its own.

Accelerate takes an `IterableDataset` to be the whole dataset. With `dispatch_batches`, its default, rank 0 alone reads
it and sends each rank a batch. Without, an `IterableDatasetShard` on each rank reads all of it and keeps a part. So a
pipeline's own `distribute` is set aside, and both ways give the same batches.
"""

from __future__ import annotations

import dataclasses
import sys
import weakref
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from stoker.core import nests
from stoker.core.chunk import ENDLESS
from stoker.interop import accelerate_states, callers
from stoker.interop.adapter_loader import AdapterLoader, length_or_none
from stoker.interop.frameworks import changed
from stoker.interop.views import WHOLE, WRITTEN, StepSplit, View, compare_listings
from stoker.loader.iterator import Progress
from stoker.loader.loader import Loader
from stoker.loader.lookups import length_of
from stoker.loader.state import EpochPosition
from stoker.plan.capabilities import Sink
from stoker.plan.node import Node
from stoker.plan.tree import pinned

_MODULE = "accelerate.data_loader"
_CLASSES = ("DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard")
_SHARD_ATTRIBUTES = ("process_index", "num_processes", "batch_size", "split_batches", "drop_last")
_LONGEST_LOOK = 100  # steps


class Reader(NamedTuple):
    """The objects of Accelerate that are calling a dataset."""

    prepared: Any  # the DataLoader. None in a spawned worker, or where only the shard is asked for its length.
    shard: Any  # its IterableDatasetShard, if it has one
    functions: frozenset[str]

    @staticmethod
    def find() -> Reader | None:
        calls = list(callers.calls(_MODULE)) if _MODULE in sys.modules else []
        if not calls:
            return None
        if not all(hasattr(sys.modules[_MODULE], name) for name in _CLASSES):
            raise changed("Accelerate", "to_torch()", "it cannot tell how the data are shared between the ranks")
        dispatcher, sharding, shard_class = (getattr(sys.modules[_MODULE], name) for name in _CLASSES)
        owners = [call.owner for call in calls]
        prepared = next((owner for owner in owners if isinstance(owner, dispatcher | sharding)), None)
        shard = next(
            (one for one in [*owners, getattr(prepared, "dataset", None)] if isinstance(one, shard_class)), None
        )
        if shard is not None and not all(hasattr(shard, name) for name in _SHARD_ATTRIBUTES):
            raise changed("Accelerate", "to_torch()", "it cannot tell which part of the data this rank keeps")
        if prepared is None and shard is None:
            return None
        return Reader(prepared, shard, frozenset(call.function for call in calls))

    @property
    def dispatches(self) -> bool:
        return isinstance(self.prepared, sys.modules[_MODULE].DataLoaderDispatcher)

    @property
    def split(self) -> StepSplit | None:
        """The split that the shard would have made, if the dataset makes it in its place."""
        return getattr(self.shard, "stoker_split", None)

    def reads_directly(self, data: Any) -> bool:
        """Whether no dataset of the user's, which could change the elements, lies between Accelerate and `data`."""
        return (self.prepared if self.shard is None else self.shard).dataset is data

    def is_early(self, data: Any) -> bool:
        """Whether a stateful loader is starting workers as it is made. They are ended before its first pass."""
        return "__init__" in self.functions and self.reads_directly(data)

    def take_over(self, data: Any) -> None:
        """Makes the shard pass everything on. A pipeline with random access can then skip the other ranks' rows,
        and no pipeline needs a whole batch of repeated rows to end an epoch."""
        shard = self.shard
        if shard is None or self.split or not self.reads_directly(data):
            return
        size = shard.batch_size // shard.num_processes if shard.split_batches else shard.batch_size
        shard.stoker_split = StepSplit(shard.process_index, shard.num_processes, size or 1, shard.drop_last)
        shard.process_index, shard.num_processes, shard.batch_size, shard.split_batches = 0, 1, 1, False

    def _whole(self, root: Node) -> View:
        """The view for Accelerate to split. A split between other ranks, as between the jobs of an array, stands."""
        processes = sys.modules["accelerate.state"].PartialState().num_processes
        if self.shard is None:
            worlds = [processes] if self.dispatches else []
        else:
            worlds = [processes, self.split.world if self.split else self.shard.num_processes]
        world = pinned(root).traits.own_shard.world
        return WHOLE if max(worlds, default=1) > 1 and world in (1, *worlds) else WRITTEN

    def view(self, loader: AdapterLoader) -> View:
        whole = self._whole(loader.written)
        if not (split := self.split):
            return whole
        root = pinned(whole.of(loader.written))
        by_position = whole == WHOLE and root.traits.seekable and not (isinstance(root, Sink) or root.traits.has_inline)
        if by_position and (loader.view.kind == "steps" or not loader.is_resuming):
            return View("steps", *split)
        # Shares that never end need not be of equal sizes, so each rank can keep to its own files.
        return WRITTEN if root.traits.endless and _is_own_share(loader.written, split) else whole

    def split_left(self, loader: AdapterLoader) -> StepSplit | None:
        """The split that the elements of the loader's view still need, if any."""
        split = self.split
        if split is None or loader.view.kind == "steps":
            return None
        return None if loader.view == WRITTEN and _is_own_share(loader.written, split) else split

    def length(self, loader: AdapterLoader) -> int:
        split = self.split_left(loader)
        return split.length(len(loader)) if split else len(loader)

    @property
    def sizes(self) -> list[int]:
        """What must stay the same for the rest of an epoch to be the same batches."""
        world = self.split.world if self.split else self.prepared.state.num_processes if self.dispatches else 1
        return [world, self.prepared.batch_size or 1, int(self.dispatches)]

    @property
    def step(self) -> int:
        """How many elements this process takes from the dataset for a step."""
        size: int = self.prepared.batch_size or 1
        if not self.dispatches or self.prepared.split_batches or getattr(self.prepared, "submesh_tp", None):
            return size
        return size * int(self.prepared.state.num_processes)


def _rows_in(batch: Any) -> int:
    leaves = nests.flatten(batch)[1]
    return next((len(leaf) for leaf in leaves if isinstance(leaf, list) or getattr(leaf, "ndim", 0) > 0), 1)


def _is_own_share(root: Node, split: StepSplit) -> bool:
    return pinned(root).traits.shard == (split.rank, split.world)


class PreparedPass:
    """One pass under Accelerate, which fetches each step before it hands over the one before."""

    def __init__(self, loader: AdapterLoader, reader: Reader, number: int, given_before: int | None) -> None:
        self._prepared, self._step, self._number = weakref.ref(reader.prepared), reader.step, number
        self._loader = weakref.ref(loader)
        self._splits_batches = reader.split is not None and reader.prepared.batch_size is None
        self._start, self._given_before = loader.next_place, given_before
        self.given: int | None = None  # It stays None where workers read.
        self._fetching = Progress(self._start)  # before the latest step

    def elements(self, loader: AdapterLoader, elements: Iterator[Any]) -> Iterator[Any]:
        self.given, self._fetching = 0, Progress(loader.next_place)
        loader.behind = self
        for self.given, element in enumerate(elements, 1):
            yield element
            if self.given % self._step == 0:
                self._fetching = loader.bookmark()
        prepared = self._prepared()
        if self.given and self._splits_batches and prepared is not None and prepared.remainder > 0:
            prepared.remainder *= _rows_in(element)

    def __call__(self) -> Progress | None:
        """Where the user of the prepared loader is, if that is behind the dataset."""
        if self.given is None or self._has_ended():
            return None
        if Reader.find() and self.given % self._step == 0:  # It asks between steps, to save that state for later.
            return None
        return self._fetching

    @property
    def is_in_use(self) -> bool:
        return self._prepared() is not None

    def _has_ended(self) -> bool:
        prepared, loader = self._prepared(), self._loader()
        if prepared is None:
            return loader is None or loader.bookmark().finished
        return bool(prepared.end_of_dataloader)

    def next_start(self, loader: AdapterLoader, reader: Reader, number: int) -> EpochPosition:
        """Where the pass after this one starts: where this one did, if it was only a look."""
        if self._was_a_look(loader, reader, number):
            return self._start
        return EpochPosition(max(loader.next_place.epoch, self._start.epoch + 1))

    def _was_a_look(self, loader: AdapterLoader, reader: Reader, number: int) -> bool:
        is_same = self._prepared() is reader.prepared
        if is_same and number != self._number:  # Accelerate has counted it.
            return False
        if self.given is None:  # Only Accelerate's count could tell that a pass in workers broke off.
            return is_same
        if loader.bookmark().finished and (not is_same or self._has_ended()):
            return False
        steps = -(-self.given // self._step) - 1
        # Without dispatch, one rank can look alone, and must not get ahead of the others. But passes of one length,
        # one after another, are a loop of short epochs.
        return steps <= 1 or (reader.shard is not None and steps <= _LONGEST_LOOK and self.given != self._given_before)


class EpochFollower:
    """Picks a dataset's epoch when a prepared loader calls `set_epoch`.

    That call comes at the start of each pass, with Accelerate's count, which starts at 0 whatever state the dataset has
    been given, and so is ignored. An epoch that the user or the Trainer gives to the prepared loader is obeyed.
    """

    def __init__(self) -> None:
        self._ahead_of_trainer = 0

    def set(self, loader: AdapterLoader, reader: Reader, epoch: int, directly: bool) -> None:
        if "__iter__" not in reader.functions:
            loader.set_epoch(epoch + (self._trainers_offset(loader, reader, epoch) if directly else 0))
            return
        last = loader.behind if isinstance(loader.behind, PreparedPass) else None
        if not last:
            loader.show(reader.view(loader))
        loader.move(last.next_start(loader, reader, epoch) if last else loader.next_place)
        if directly and accelerate_states.is_stateful(reader.prepared):
            accelerate_states.end_early_workers(reader.prepared)
            accelerate_states.Saving(reader.prepared, loader, reader.dispatches, reader.sizes)
        loader.show(reader.view(loader))
        if reader.shard is not None and loader.view != WRITTEN and not last:
            compare_listings(loader.written, seeds=True)
        loader.behind = PreparedPass(loader, reader, epoch, last.given if last else None)
        split = reader.split
        if split and not split.drop_last and (reader.prepared.batch_size or not reader.prepared.num_workers):
            # How many rows of the last step `gather_for_metrics` keeps. On a stream, `StepSplit.own` finds out.
            count = length_of((WHOLE if loader.view.kind == "steps" else loader.view).of(loader.written))
            reader.prepared.remainder = -1 if count is None or count == ENDLESS else count % split.step

    def _trainers_offset(self, loader: AdapterLoader, reader: Reader, epoch: int) -> int:
        """How far the data's epoch is ahead of the Trainer's. Without a length, the Trainer resumes in its epoch 0,
        and skips the batches of all epochs so far in that."""
        trainer = next((call.owner for call in callers.calls("transformers.trainer") if call.owner), None)
        if trainer is None or loader.written.traits.endless or length_or_none(loader) is not None:
            return 0
        if epoch == 0:
            self._ahead_of_trainer = loader.next_place.epoch if loader.is_resuming else 0
            if reader.prepared.skip_batches:
                self._ahead_of_trainer = _skip_epochs(loader, reader, trainer.args.gradient_accumulation_steps)
        return self._ahead_of_trainer


def _skip_epochs(loader: AdapterLoader, reader: Reader, accumulated: int) -> int:
    """Takes whole epochs off what the prepared loader is to skip, and returns how many."""
    prepared, epoch = reader.prepared, 0
    step = reader.step * (reader.split.world if reader.split else 1)
    with Loader(
        reader.view(loader).of(loader.written), dataclasses.replace(loader.settings, progress=False)
    ) as counting:
        while prepared.skip_batches:
            counting.set_epoch(epoch)
            count = sum(1 for _ in islice(counting, prepared.skip_batches * step + 1))
            batches = count // step if prepared.drop_last else -(-count // step)
            batches += -batches % accumulated  # The Trainer counts a short last update as a full one.
            if not 0 < batches <= prepared.skip_batches:
                break
            prepared.skip_batches -= batches
            epoch += 1
    return epoch
