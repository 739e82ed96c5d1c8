"""How many rows go in a stage's next chunk. It does not change the output."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from stoker.runtime.memory import Ledger, Share, tidy_heap_when_due

# Long enough to dwarf the cost of handing a chunk over, short enough to share work out and to stop promptly.
_THREAD_SECONDS = 0.003
_PROCESS_SECONDS = 0.03
_LONGEST_SECONDS = 0.1
_CLUSTER_SECONDS = 0.2  # One driver can hand a cluster only a few thousand tasks a second.
_MOST_ROWS = 16384
# A function that mostly waits gets chunks with this much computing in them, if they take no longer than that.
_WAITING_CPU_SECONDS, _WAITING_SECONDS = 0.0005, 0.03
_WAITING_SECONDS_PER_THREAD = 0.0003  # Or hundreds of threads would spend the whole GIL on handing chunks over.
_MOST_STRETCH = 8
# A chunk may take this many times its overhead, up to a limit. While chunks cannot be smaller, some are made larger.
_AMORTISED, _LONGEST_AMORTISED_SECONDS, _PROBED_EVERY = 4, 1.0, 32


class Cost(NamedTuple):
    """What one chunk took."""

    rows: int
    size: int
    seconds: float
    cpu_seconds: float
    stalled_seconds: float  # the part that does not grow with its rows: waiting for the GIL, or for a worker
    remote: bool = False


class _Overhead:
    """The seconds that a chunk takes however few rows it has, as for a thousand columns or a trip to a database.

    It is where a line through the quickest chunks of the last two sizes meets 0 rows. With only the time for each row
    to go by, a sizer would answer a large overhead with smaller chunks, which makes each row slower still.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.chunks = 0
        self._earlier = self._latest = (0, 0.0)  # rows and seconds

    def observe(self, rows: int, seconds: float) -> None:
        like, took = self._latest
        self.chunks += 1
        if is_new := not like / 2 < rows < 2 * like:
            self._earlier = self._latest
        if is_new or seconds * like < took * rows:
            self._latest = rows, seconds
            (few, short), (many, long) = sorted((self._earlier, self._latest))
            self.seconds = min(max(short * many - long * few, 0) / max(many - few, 1), short, long)


class ChunkSizer:
    """Learns from a stage's recent chunks. It lasts across the passes of a loader."""

    def __init__(
        self,
        ledger: Ledger,
        *,
        python: bool,
        row_multiple: int,
        batch_size: int,
        fixed_rows: int | None,
        views: bool = False,
        cluster: bool = False,
    ) -> None:
        """`views`: its results are views of its input, so that small chunks would save no memory."""
        self.row_multiple = row_multiple  # a chunk is always a multiple of this
        self.batch_size = batch_size
        self.rows = fixed_rows or row_multiple
        self.row_bytes = 0
        self.why = "to begin with"
        self.seconds = _CLUSTER_SECONDS if cluster else _THREAD_SECONDS  # that a chunk should take
        # Chunks are this many times larger while each hand-over is slow, as when the trainer holds the GIL.
        self.stretch = 1
        self.woken_late = 0.0  # the seconds that a thread took to go on, once there was room for the latest chunk
        self._python, self._cluster = python, cluster
        # Native code fills megabytes in a millisecond, and the Python around each chunk would be a quarter of that.
        self._least_stretch = _MOST_STRETCH if views else 1 if python else 2
        self._fixed = fixed_rows is not None
        self._costs: deque[float] = deque(maxlen=3)
        self._stall = 0.0
        self._stalls = deque([0.0] * 9, maxlen=9)
        self._trained = math.inf  # the consumer's clock, at the latest chunk
        self._overhead = _Overhead()
        self._remote = False
        self.use(ledger)

    def rows_after(self, fed: int) -> int:
        """The rows for the next chunk. If it can end where a batch does, no list has to be cut and joined."""
        rows = self.rows
        return rows if self._fixed or rows < self.batch_size else rows - (fed + rows) % self.batch_size

    def use(self, ledger: Ledger) -> None:
        """Sizes chunks by this view of the ledger, which may differ from pass to pass."""
        self._ledger, self._limits = ledger, (ledger.chunk_bytes, ledger.share(Share.LARGEST_CHUNK))
        self._set_most_bytes()

    def _set_most_bytes(self) -> None:
        """Rows cross to a worker by copying, which looks like a stall but grows with the chunk."""
        usual, largest = self._limits
        self.most_bytes = min(usual * max(1 if self._remote else self.stretch, self._least_stretch), largest)

    def check_fits(self, cost: Cost, stage: str) -> None:
        """Raises `BudgetError` if even the smallest chunk is too large."""
        size = cost.size * min(self.row_multiple, cost.rows) // cost.rows
        if size > self._ledger.budget:
            what = f"A batch of {self.row_multiple}" if self.row_multiple > 1 else "One element"
            self._ledger.check_fits(size, f"{what} of {stage}", "make elements or batches smaller")

    def observe(self, cost: Cost, *, crowded: int, surprised: bool, trained: float) -> None:
        """`crowded`: the stage's threads if they are more than the cores, or 0. `surprised`: the task stopped early.
        `trained`: a clock that stands still while the consumer waits."""
        rows = cost.rows
        tidy_heap_when_due()
        if self._ledger.strict and (self._python or self._ledger.is_one_of_many):
            self._ledger.sweeper.passed(cost.size, self._ledger.budget)
        if surprised:
            self._costs.clear()
        took = cost.seconds - cost.stalled_seconds if self._python else cost.cpu_seconds
        self._costs.append(took / rows)
        self.row_bytes = max(cost.size // rows, self.row_bytes // 2, 1)
        if self._fixed:
            return
        each = max(min(self._costs), 1e-9)
        self._stretch(cost.stalled_seconds + self.woken_late, each * self.rows, trained - self._trained)
        self._remote, self.woken_late, self._trained = cost.remote, 0.0, trained
        self._set_most_bytes()
        self.seconds = min((_PROCESS_SECONDS if cost.remote else _THREAD_SECONDS) * self.stretch, _LONGEST_SECONDS)
        if cost.remote and self._cluster:
            self.seconds = _CLUSTER_SECONDS
        self._overhead.observe(rows, took)
        self.seconds = max(self.seconds, min(_AMORTISED * self._overhead.seconds, _LONGEST_AMORTISED_SECONDS))
        best = int(self.seconds / each)
        if self._overhead.chunks % _PROBED_EVERY == 4 and rows == self.row_multiple and took < _LONGEST_SECONDS:
            best = max(best, 2 * rows)
        if crowded and self._python:
            longest = max(_WAITING_SECONDS, crowded * _WAITING_SECONDS_PER_THREAD)
            best = max(best, int(min(_WAITING_CPU_SECONDS * rows / (cost.cpu_seconds or 1), longest / each)))
            self.seconds = max(self.seconds, min(best * each, longest))
        fitting, most = self.most_bytes // self.row_bytes, _MOST_ROWS * self._least_stretch
        self.why = "by their size" if fitting < min(best, most) else "by the time they take"
        best = min(best, fitting, max(8 * rows, self.rows), most)
        self.rows = max(best - best % self.row_multiple, self.row_multiple)

    def _stretch(self, stalled: float, working: float, training: float) -> None:
        """Doubles or halves `stretch`. It does so seldom, since buffers of a new size are slow to fault in."""
        self._stall += (stalled - self._stall) / (3 if stalled > self._stall else 16)
        self._stalls.append(stalled)
        # Any machine stalls now and then. Larger chunks are worth their memory only if that will go on.
        slow = min(self._stall, stalled) > max(working / 2, 0.001)
        if slow and max(training, sorted(self._stalls)[4]) > stalled / 4:
            doublings = math.ceil(math.log2(2 * stalled / working))
            self.stretch = min(self.stretch << doublings, _MOST_STRETCH)
        elif self._stall < working / 50:
            self.stretch = max(self.stretch // 2, 1)
