"""`Dataset`: a frozen pipeline. Each method returns a new one, and nothing is read until it is needed."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from stoker import _native
from stoker.errors import PipelineError, whole_number
from stoker.loader.loader import Loader, known_length, new_resources, new_scope, one_pass
from stoker.operators.buffered_shuffle import BufferedShuffle
from stoker.operators.element import Filter, Map, Prefetch, RandomMap, UserFunction
from stoker.operators.group import Batch, Collate
from stoker.operators.ignore import IgnoreErrors
from stoker.operators.order import FullShuffle, Repeat, Slice
from stoker.plan.explain import explain
from stoker.plan.node import ENDLESS, Epochs, Node, count_upstream
from stoker.plan.passes import plan
from stoker.plan.positions import chain_label
from stoker.plan.stage import Apply
from stoker.plan.step import Overrides, Step
from stoker.runtime.chunk import new_tags
from stoker.runtime.memory import parse_size
from stoker.runtime.run import Settings

EXECUTORS = ("inline", "threads")
_LOOKING = Settings(executor="inline")


class Dataset:
    """A source and the operators after it. Make one with a source such as `stoker.read_tfrecord`.

    >>> import stoker
    >>> squares = stoker.range(5).map(lambda n: n * n).batch(3)
    >>> [batch.tolist() for batch in squares]
    [[0, 1, 4], [9, 16]]
    """

    def __init__(self, node: Node) -> None:
        self._node = node

    def _apply(self, step: Step) -> Dataset:
        return Dataset(Apply((self._node,), step))

    # Elements

    def map(
        self, fn: Callable[..., Any], num_parallel_calls: int | None = None, *, executor: str | None = None
    ) -> Dataset:
        """Applies `fn` to each element. If it needs several arguments, it gets a tuple unpacked.

        It runs ahead and in parallel, so it must be pure and thread-safe. `executor="inline"` runs one
        that is not: in order, on the consumer's thread, with no read-ahead.
        """
        given = Overrides(_executor(executor), _optional("num_parallel_calls", num_parallel_calls, 1))
        return self._apply(Map(UserFunction.of(fn, "map"), given))

    def random_map(self, fn: Callable[..., Any], *, seed: int = 0) -> Dataset:
        """Calls `fn(element, rng)`, with a NumPy generator that is the element's own in each epoch."""
        before = count_upstream(self._node, lambda node: isinstance(getattr(node, "step", None), RandomMap))
        key = _key(seed, -1 - before)
        return self._apply(RandomMap(UserFunction.of(fn, "random_map", extra=1), Overrides(), key))

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        """Keeps the elements for which `predicate` is true."""
        return self._apply(Filter(UserFunction.of(predicate, "filter"), Overrides()))

    def ignore_errors(self, *, max_errors: int | None = None) -> Dataset:
        """Drops elements that are damaged or raise, and lists them in `loader.skipped`.

        The error after `max_errors` in a pass is raised. So is one that would cut the pass short: a failed
        read, or an exception from a generator.
        """
        limit = None if max_errors is None else whole_number("max_errors", max_errors)
        return Dataset(IgnoreErrors((self._node,), limit))

    # Order

    def shuffle(
        self, buffer_size: int | None = None, seed: int | None = 0, reshuffle_each_iteration: bool | None = True
    ) -> Dataset:
        """With no `buffer_size`, a full permutation, which needs random access and no memory.

        With one, each element is drawn from a buffer of that many, and files are mixed too.
        """
        seed = whole_number("seed", seed or 0, None)
        key = _key(seed, count_upstream(self._node, lambda node: isinstance(node, FullShuffle | BufferedShuffle)))
        reshuffle = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        if buffer_size is not None:
            size = min(whole_number("buffer_size", buffer_size, 1), ENDLESS)
            return Dataset(BufferedShuffle((self._node,), size, seed, key, reshuffle))
        if self._node.endless:
            raise PipelineError(
                "shuffle() cannot permute data that repeat for ever. Shuffle before repeat(), or pass buffer_size=."
            )
        if obstacle := self._node.obstacle():
            raise PipelineError(
                f"shuffle() needs random access, but {obstacle}. Pass buffer_size= to shuffle through a buffer, "
                "shuffle before that point, or cache() first."
            )
        return Dataset(FullShuffle((self._node.indexed(),), seed, key, reshuffle))

    def repeat(self, count: int | None = None) -> Dataset:
        """Goes through the data `count` times, or for ever. Each pass is shuffled anew."""
        before = count_upstream(self._node, lambda node: isinstance(node, Repeat))
        return Dataset(Repeat((self._node,), _optional("count", count, 0), before))

    def take(self, count: int) -> Dataset:
        """The first `count` elements, or all for -1."""
        stop = _optional("count", count, 0)
        return self if stop is None else Dataset(Slice((self._node,), f"take({stop})", stop=min(stop, ENDLESS - 1)))

    def skip(self, count: int) -> Dataset:
        """All but the first `count` elements, or none for -1."""
        start = _optional("count", count, 0)
        if start is None:
            return self.take(0)
        if start and any(isinstance(n, FullShuffle | BufferedShuffle) and n.reshuffle for n in self._node.walk()):
            warnings.warn(
                "skip() after a shuffle drops other elements in each epoch, so a split made with take() and "
                "skip() leaks. Split first, or shuffle with reshuffle_each_iteration=False.",
                stacklevel=2,
            )
        return Dataset(Slice((self._node,), f"skip({start})", start=min(start, ENDLESS)))

    def shard(self, num_shards: int, index: int) -> Dataset:
        """Every `num_shards`-th element, starting with element `index`."""
        num_shards, index = whole_number("num_shards", num_shards, 1), whole_number("index", index)
        if index >= num_shards:
            raise PipelineError(f"index must be below num_shards, which is {num_shards}, but is {index}.")
        return Dataset(Slice((self._node,), f"shard({num_shards}, {index})", start=index, step=num_shards))

    # Groups

    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Stacks each `batch_size` elements into the same nest of NumPy arrays."""
        size = whole_number("batch_size", batch_size, 1)
        call = f"batch({size}, drop_remainder=True)" if drop_remainder else f"batch({size})"
        return Dataset(Batch((self._node,), size, bool(drop_remainder), Collate(call)))

    def prefetch(self, buffer_size: int | None = None) -> Dataset:
        """Keeps `buffer_size` elements ready at this point. Without it, prefetching is automatic."""
        return self._apply(Prefetch(_optional("buffer_size", buffer_size, 0) or None))

    # Running

    def loader(
        self, *, memory: int | str | None = None, workers: int | None = None, executor: str | None = None
    ) -> Loader:
        """A `Loader`, for epochs and saved state. No setting changes the output.

        `memory` is a budget such as "2GB". `workers` caps the threads of each stage. `executor` is
        "inline", "threads", or None to choose by measuring.
        """
        settings = Settings(
            _executor(executor),
            None if workers is None else whole_number("workers", workers, 1),
            None if memory is None else parse_size(memory),
        )
        return Loader(self._node, settings)

    def __iter__(self) -> Iterator[Any]:
        """The next epoch, as counted by the last random stage."""
        epochs = next((node.epochs for node in self._node.walk() if node.epochs), Epochs())
        return one_pass(self._node, Settings(), epochs)

    # Looking

    def __len__(self) -> int:
        """The number of elements. A TypeError where that would take a scan."""
        return known_length(self._node)

    def __bool__(self) -> bool:
        return True

    def count(self) -> int:
        """The number of elements in epoch 0, read through if need be."""
        length = self._node.pinned().length()
        if self._node.endless and length != 0:
            raise PipelineError("This dataset repeats for ever, so it cannot be counted. Use take(n) to end it.")
        return sum(1 for _ in one_pass(self._node, Settings(), Epochs())) if length is None else length

    def __getitem__(self, index: int) -> Any:
        """Element `index` of epoch 0. It needs random access."""
        if isinstance(index, slice):
            raise TypeError("A dataset cannot be sliced. Use skip(n) and take(n).")
        position = operator.index(index)
        if obstacle := self._node.obstacle():
            raise NoRandomAccess(f"dataset[i] needs random access, but {obstacle}. Use skip(i).peek().")
        node = self._node.indexed().pinned()
        length = node.length() or 0
        if not (0 if length == ENDLESS else -length) <= position < length:
            size = "no end" if length == ENDLESS else f"{length} elements"
            raise IndexError(f"Element {position} is out of range for a dataset with {size}.")
        scope = new_scope(new_resources(_LOOKING), 0)
        try:
            chunk = node.gather(new_tags(1, 0, position % length, scope.lap), scope.context())
        finally:
            scope.lifetime.close()
        if chunk.failures:
            raise chunk.failures[0].noted()
        return chunk.block.rows()[0]

    def peek(self) -> Any:
        """The first element of epoch 0. It starts no thread and computes nothing more."""
        for element in one_pass(self._node, _LOOKING, Epochs()):
            return element
        raise PipelineError(f"{chain_label(self._node)} is empty, so there is nothing to peek at.")

    def explain(self) -> str:
        """How the pipeline will run, as text."""
        return explain(self._node, plan(self._node), new_resources(Settings()))

    def __repr__(self) -> str:
        return f"<stoker.Dataset {chain_label(self._node)}>"


class NoRandomAccess(PipelineError, TypeError):
    """A TypeError too, as Python raises for anything else that cannot be indexed."""


def _executor(name: str | None) -> str | None:
    if name is not None and name not in EXECUTORS:
        raise PipelineError(f"executor must be None or one of {EXECUTORS}, but is {name!r}.")
    return name


def _optional(name: str, value: int | None, least: int) -> int | None:
    """None for None, and for -1, which tf.data uses for "all" and for AUTOTUNE."""
    if value is None or whole_number(name, value, None) == -1:
        return None
    return whole_number(name, value, least)


def _key(seed: int, stage: int) -> int:
    """A 64-bit key from a seed of any size, and a number that tells the stage from others like it."""
    seed = whole_number("seed", seed, None)
    words = seed.to_bytes(8 * (seed.bit_length() // 64 + 1), "little", signed=True)
    key = stage
    for start in range(0, len(words), 8):
        key = _native.mix(key, int.from_bytes(words[start : start + 8], "little", signed=True))
    return key
