"""The memory that a loader's worker processes take before they do any work."""

from __future__ import annotations

from stoker.runtime.memory import Ledger, format_size

_BARE_WORKER_BYTES = 32_000_000  # Python, NumPy and Stoker


class Unfit(Exception):
    """Says why a stage cannot run in processes."""

    def __init__(self, reason: str, *, one_thread: bool = False) -> None:
        super().__init__(reason)
        self.one_thread = one_thread


class Crew:
    """Stages share their workers, so the charge is for as many as the widest has had, each as large as the largest."""

    def __init__(self, ledger: Ledger) -> None:
        self.strict = ledger.strict
        self.baseline = _BARE_WORKER_BYTES
        self.count = 0
        self._ledger = ledger
        self._account = ledger.account(None)

    def expect(self, job_bytes: int) -> None:
        self.measured(_BARE_WORKER_BYTES + job_bytes)

    def measured(self, size: int) -> None:
        self.baseline = max(self.baseline, size)

    def room(self, required: bool = False) -> int:
        """For workers, after what other parts cannot do without. Unless it is `required`, queues keep a share."""
        budget = self._ledger.budget
        return (budget if required else budget * 2 // 3) - self._account.needed_by_others()

    def affordable(self) -> int:
        return max(self.room(), 0) // self.baseline

    def shortage(self) -> str:
        return f"the memory budget is {format_size(self._ledger.budget)}"

    def engage(self, wanted: int, stage: str, *, required: bool) -> int:
        """Charges for as many of `wanted` workers as fit, and returns how many that is."""
        most = max(self.affordable(), required)
        if required:
            self._account.require(self.baseline, f"A worker for {stage}", 'pass executor="threads" or "inline"')
        self.count = min(max(self.count, wanted), most)
        self._account.hold(self.count * self.baseline)
        if not most:
            raise Unfit(f"a worker takes {format_size(self.baseline)}, and {self.shortage()}")
        return min(wanted, most)
