"""What the parts of a running pipeline share."""

from __future__ import annotations

import copy
import dataclasses

from stoker import _native
from stoker.runtime.chunk import Failure
from stoker.runtime.frozen import frozen
from stoker.runtime.lifetime import Lifetime
from stoker.runtime.memory import Ledger
from stoker.runtime.pace import Pace
from stoker.runtime.statistics import Statistics


@frozen
class Settings:
    """How to run a pipeline. None of it changes the output."""

    executor: str | None = None
    workers: int | None = None
    memory: int | None = None
    chunk_rows: int | None = None  # pins the size of chunks, for tests and sweeps


@dataclasses.dataclass(frozen=True)
class Skipped:
    """Something that `ignore_errors` dropped."""

    error: BaseException
    stage: str
    element: str
    rows: int = 1  # more where a whole batch went with it

    def __str__(self) -> str:
        where = f" (in {self.stage}, for {self.element})" if self.stage else ""
        batch = f"; its whole batch of {self.rows} was dropped" if self.rows > 1 else ""
        return f"{type(self.error).__name__}: {self.error}{where}{batch}"


class Resources:
    """What a loader keeps from one pass to the next."""

    def __init__(self, settings: Settings, cores: int, machine_memory: int) -> None:
        self.settings = settings
        self.threads = settings.workers or cores
        self.ledger = Ledger(settings.memory or machine_memory // 4, strict=settings.memory is not None)
        self.statistics = Statistics()
        self.paces: dict[object, Pace] = {}  # by stage
        self.skipped: dict[tuple[str, str], Skipped] = {}

    def nested(self) -> Resources:
        """For a pipeline within an element. Its measurements go with it, or they would pile up."""
        nested = copy.copy(self)
        nested.statistics, nested.paces = Statistics(), {}
        return nested

    def skip(self, failure: Failure) -> None:
        """Lists a loss once, however many passes meet it."""
        error: BaseException | None = failure.error
        while error is not None and error.__traceback__ is not None:
            error.__traceback__ = None  # Its frames hold the whole chunk.
            error = error.__cause__ or error.__context__
        key = (failure.stage, failure.element or str(failure.error))
        self.skipped.setdefault(key, Skipped(failure.error, failure.stage, failure.element, failure.spoiled))


@frozen
class Context:
    """All that a task may use beside its chunk."""

    pool: _native.Pool
    statistics: Statistics
    lifetime: Lifetime
    unguarded: bool  # the user asked the loader for threads, and so vouches for their objects
    inline: bool
    # If set, a step may stop early once its rows take this many bytes, or far longer than was expected.
    most_bytes: int | None = None

    def undivided(self) -> Context:
        return dataclasses.replace(self, most_bytes=None)
