"""Calls a user's function on each row of a chunk, and turns what it raises into that row's failure."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from stoker.errors import PipelineError, StorageError
from stoker.runtime.chunk import Chunk, Failure, Rows
from stoker.runtime.exclusive import Turnstile
from stoker.runtime.run import Context

Function = Callable[..., Any]


def name_of(function: Function) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        code = function.__code__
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
    function: Function, chunk: Chunk, stage: str, turnstile: Turnstile, context: Context, rows: list[Any] | None = None
) -> Chunk:
    """A chunk of the results for `rows`, which are the chunk's own by default."""
    rows = chunk.block.rows() if rows is None else rows
    failures = dict(chunk.failures)
    arguments = (function, rows, failures, stage, context.lifetime.stopped)
    results = _results(*arguments) if context.unguarded else turnstile.run(_results, *arguments)
    context.lifetime.check()
    return Chunk(Rows(results), chunk.tags, failures)


def _results(
    function: Function, rows: list[Any], failures: dict[int, Failure], stage: str, stopped: list[bool]
) -> list[Any]:
    results: list[Any] = []
    for stop in [*sorted(failures), len(rows)]:
        pending = iter(rows[len(results) : stop] if failures else rows)
        while len(results) < stop:
            try:
                for row in pending:
                    if stopped:
                        return results
                    results.append(function(row))
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                failures[len(results)] = failure_for(error, stage)
                results.append(None)
        results.append(None)
    results.pop()
    return results


def failure_for(error: BaseException, stage: str) -> Failure:
    if isinstance(error, StopIteration):  # It would end the consumer's loop as if the data had ended.
        cause, error = error, RuntimeError(f"{stage} raised StopIteration")
        error.__cause__ = cause
    # These say nothing about the element, so dropping it would hide a fault of the run.
    fatal = not isinstance(error, Exception) or isinstance(error, MemoryError | StorageError)
    return Failure(error, stage, counts=not fatal, fatal=fatal)
