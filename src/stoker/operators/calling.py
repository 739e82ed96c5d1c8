"""Calls a user's function on each row of a chunk, and turns what it raises into that row's failure."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from stoker import _native
from stoker.core import nests
from stoker.core.chunk import Chunk, Failure, Rows
from stoker.errors import DataError, PipelineError, StorageError
from stoker.extras import MissingExtra
from stoker.runtime.context import Context
from stoker.runtime.lifetime import Stopped

Function = Callable[..., Any]

_LONGEST_RUN = 128
_NUMBERS = (int, float, bool)

# Whether the user's code that is running comes after `batch`, or None if the pipeline does not show it. It is unset
# outside a pipeline. A transform that this code calls has no other way to tell a batch from the frames of one clip.
running_after_batch: ContextVar[bool | None] = ContextVar("running_after_batch")


class Unclear(DataError):
    """The program must say what a field is. The element is sound, so `ignore_errors` does not drop it."""


class running:
    """Sets `running_after_batch` within a `with` block."""

    def __init__(self, after_batch: bool | None = None) -> None:
        self._after_batch = after_batch

    def __enter__(self) -> None:
        self._token = running_after_batch.set(self._after_batch)

    def __exit__(self, *error: object) -> None:
        running_after_batch.reset(self._token)


def name_of(function: Function) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>" and (code := getattr(inspect.unwrap(function), "__code__", None)):
        return f"<lambda> at {code.co_filename.rpartition('/')[2]}:{code.co_firstlineno}"
    return name


def unpacking(function: Function, operator: str, extra: int = 0) -> Function:
    """`function` as one that takes an element and then `extra` arguments.

    If it needs more positional arguments than that, it gets a tuple element unpacked.
    """
    if not callable(function):
        raise PipelineError(f"{operator} needs a function, but was given {type(function).__name__}.")
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Many built-in functions have no signature.
        return function
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    needed = sum(p.kind in positional and p.default is p.empty for p in parameters)
    return functools.partial(_unpacked, function) if needed > 1 + extra else function


def _unpacked(function: Function, element: Any, *extra: Any) -> Any:
    return function(*element, *extra) if isinstance(element, tuple) else function(element, *extra)


def call_each(
    function: Function,
    chunk: Chunk,
    stage: str,
    context: Context,
    rows: list[Any] | None = None,
    after_batch: bool | None = None,
) -> Chunk:
    """A chunk of the results for `rows`, which are the chunk's own by default. It may leave some unfinished."""
    rows = chunk.block.rows() if rows is None else rows
    failures = dict(chunk.failures)
    if context.refusal:
        failures = dict.fromkeys(range(len(rows)), Failure(context.refusal, stage)) | failures
        return Chunk(Rows([None] * len(rows)), chunk.tags, failures)
    with running(after_batch):
        results, size = _results(function, rows, failures, stage, context)
    done = len(results)
    result = Chunk(Rows(results, size), chunk.tags[:done], {row: f for row, f in failures.items() if row < done})
    result.unfinished = len(rows) - done
    return result


def _results(
    function: Function, rows: list[Any], failures: dict[int, Failure], stage: str, context: Context
) -> tuple[list[Any], int]:
    """Returns the results and their size. Between short runs of calls it looks for a closed pass and for rows that
    have grown slow. Every result but a number is weighed, since the very next can be a thousand times larger."""
    results: list[Any] = []
    failed_before = sorted(failures, reverse=True)
    run, weigh = min(len(rows) // 16 + 1, _LONGEST_RUN), _native.weigh
    size, most_bytes, deadline = 0, math.inf, math.inf
    if context.most_bytes:
        most_bytes, deadline = context.room, perf_counter() + context.patience
    while (start := len(results)) < len(rows):
        context.lifetime.check()
        if start and (size > most_bytes or perf_counter() > deadline):
            break
        if failed_before and failed_before[-1] == start:
            failed_before.pop()
            results.append(None)
            continue
        stop = min(start + (run if start else 1), *failed_before[-1:], len(rows))
        try:
            if start and type(results[-1]) in _NUMBERS:
                for row in rows[start:stop]:
                    results.append(function(row))
                size += 40 * (stop - start) if type(results[-1]) in _NUMBERS else nests.size_of(results[start:])
                continue
            for row in rows[start:stop]:
                result = function(row)
                size += 8 + (weight if (weight := weigh(result)) >= 0 else nests.size_of(result))
                results.append(result)
                if size > most_bytes:
                    break
        except (KeyboardInterrupt, Stopped):
            raise
        except BaseException as error:
            failures[len(results)] = failure_for(error, stage)
            results.append(None)
    return results, size


def failure_for(error: BaseException, stage: str) -> Failure:
    if isinstance(error, StopIteration):  # It would end the consumer's loop as if the data had ended.
        cause, error = error, RuntimeError(f"{stage} raised StopIteration")
        error.__cause__ = cause
    if "same thread" in str(error.args[:1]):  # sqlite3's words
        error.add_note(
            'This object is tied to one thread. Let only the pipeline open it, on first use, or pass executor="inline".'
        )
    # These say nothing about the element, so dropping it would hide a fault of the run.
    fatal = not isinstance(error, Exception) or isinstance(error, MemoryError | StorageError | MissingExtra | Unclear)
    if is_open_already(error):
        error.add_note('Open it once, before the pipeline runs, or pass executor="processes".')
        fatal = True
    return Failure(error, stage, counts=not fatal, fatal=fatal)


def is_open_already(error: BaseException) -> bool:
    """Whether it is LMDB's error for a database that this process has open."""
    return "already open in this process" in str(error.args[:1])
