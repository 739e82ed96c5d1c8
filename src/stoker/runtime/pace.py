"""How many rows go in a stage's next chunk, and how many threads it gets. Neither changes the output."""

from __future__ import annotations

from collections import deque

# Long enough to dwarf the cost of handing a chunk over, short enough to share work out and to stop promptly.
_CHUNK_SECONDS = 0.003
_MOST_ROWS = 16384
# Python code that takes less for a row is bound by the GIL, and more threads would only contend for it.
_PYTHON_ROW_SECONDS = 20e-6


class Pace:
    """Learns from a stage's recent chunks. It lasts across the passes of a loader."""

    def __init__(
        self,
        *,
        threads: int,
        chosen: bool,
        python: bool,
        granule: int,
        batch_size: int,
        chunk_bytes: int,
        fixed_rows: int | None,
    ) -> None:
        self.most_threads = threads
        self.threads = threads if chosen else 1
        self.chosen = chosen  # the user asked for that many threads
        self.granule = granule  # a chunk is always a multiple of this
        self.batch_size = batch_size
        self.rows = fixed_rows or granule
        self.row_bytes = 0
        self._python = python
        self._chunk_bytes = chunk_bytes
        self._fixed = fixed_rows is not None
        self._costs: deque[float] = deque(maxlen=3)

    def rows_after(self, fed: int) -> int:
        """The rows for the next chunk. If it can end where a batch does, no list has to be cut and joined."""
        rows = self.rows
        return rows if self._fixed or rows < self.batch_size else rows - (fed + rows) % self.batch_size

    def observe(self, rows: int, size: int, seconds: float, cpu_seconds: float, *, surprised: bool) -> None:
        if surprised:
            self._costs.clear()
        # Native work is judged by CPU time, since its wall time includes the wait to get the GIL back.
        self._costs.append((seconds if self._python else cpu_seconds) / rows)
        self.row_bytes = max(size // rows, self.row_bytes // 2, 1)
        cost = max(min(self._costs), 1e-9)
        if not self._fixed:
            grown = max(8 * rows, self.rows)
            best = min(int(_CHUNK_SECONDS / cost), self._chunk_bytes // self.row_bytes, grown, _MOST_ROWS)
            self.rows = max(best - best % self.granule, self.granule)
        if not self.chosen:
            # The first few rows of a cheap function look slow, for the cost of the chunk around them.
            busy = cost * rows >= _CHUNK_SECONDS / 20 and (not self._python or cost >= _PYTHON_ROW_SECONDS)
            self.threads = self.most_threads if busy else 1 if self._python else self.threads
