"""Operators that look at one element at a time."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from stoker import _native
from stoker.operators.calling import Function, call_each, name_of, unpacking
from stoker.plan.node import Epochs, frozen
from stoker.plan.step import Overrides, Step, Work
from stoker.runtime import exclusive
from stoker.runtime.chunk import Chunk
from stoker.runtime.run import Context


@frozen
class UserFunction:
    name: str
    call: Function
    turnstile: exclusive.Turnstile

    @staticmethod
    def of(function: Function, operator: str, extra: int = 0) -> UserFunction:
        call = unpacking(function, operator, extra)
        return UserFunction(f"{operator}({name_of(function)})", call, exclusive.for_function(function))


@frozen
class Map(Step):
    function: UserFunction
    given: Overrides

    def label(self) -> str:
        return self.function.name

    @property
    def overrides(self) -> Overrides:
        return self.given

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return call_each(self.function.call, chunk, self.label(), self.function.turnstile, context)


@frozen
class RandomMap(Map):
    key: int
    counter: Epochs = dataclasses.field(default_factory=Epochs)

    @property
    def epochs(self) -> Epochs | None:
        return self.counter

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        from stoker.operators.draws import generator_from

        seeds = np.empty((len(chunk), 4), np.uint64)
        _native.row_seeds(chunk.tags, self.key, seeds)
        call = self.function.call
        pairs = list(zip(chunk.block.rows(), seeds, strict=True))

        def with_generator(pair: tuple[Any, Any]) -> Any:
            return call(pair[0], generator_from(pair[1]))

        return call_each(with_generator, chunk, self.label(), self.function.turnstile, context, pairs)


@frozen
class Filter(Map):
    def signature(self) -> str | None:
        return "filter"

    @property
    def keeps_rows(self) -> bool:
        return False

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        test = functools.partial(_is_true, self.function.call)
        verdicts = call_each(test, chunk, self.label(), self.function.turnstile, context)
        # Nobody knows whether a failed row would have passed, so it no longer stands for one element.
        chunk.failures = {row: dataclasses.replace(f, counts=False) for row, f in verdicts.failures.items()}
        return chunk.without([row for row, kept in enumerate(verdicts.block.rows()) if kept is False])


def _is_true(predicate: Function, element: Any) -> bool:
    return bool(predicate(element))


@frozen
class Prefetch(Step):
    ahead: int | None

    def label(self) -> str:
        return f"prefetch({self.ahead or ''})"

    @property
    def work(self) -> Work:
        return Work.TRIVIAL

    @property
    def overrides(self) -> Overrides:
        return Overrides(ahead=self.ahead)

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return chunk
