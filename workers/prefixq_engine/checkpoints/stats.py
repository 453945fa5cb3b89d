"""What became of reads and writes, for metrics and the log."""

import logging
import time
from collections import Counter, defaultdict

log = logging.getLogger(__name__)

OUTCOMES = {"read": ("ok", "skipped", "rejected", "failed"), "write": ("ok", "skipped", "dropped", "full", "failed")}
PARTICIPLES = {"read": "read", "write": "written"}
LOG_EVERY_SECONDS = 60
PAUSE_SECONDS = 60


class TransferStats:
    def __init__(self) -> None:
        self.outcomes: Counter[tuple[str, str]] = Counter()
        self.bytes: Counter[str] = Counter()
        self.seconds: dict[str, float] = defaultdict(float)
        self._quiet_until: dict[str, float] = {}
        self._paused_until = 0.0

    def count(self, direction: str, outcome: str, cause: object = None, size: int = 0, seconds: float = 0) -> None:
        """Counts one try. A `cause` of failure is logged, at most once a minute for each outcome."""
        self.outcomes[direction, outcome] += 1
        self.bytes[direction] += size
        self.seconds[direction] += seconds
        if cause is not None and self._may_log(f"{direction} {outcome}"):
            reason = (str(cause) or type(cause).__name__).partition("\n")[0]
            log.warning("a checkpoint was not %s (%s); jobs go on", PARTICIPLES[direction], reason)

    def count_skipped(self, direction: str, rates: str) -> None:
        """Counts a transfer that would not pay, which is no failure. The `rates` are logged at most once a minute."""
        self.outcomes[direction, "skipped"] += 1
        if self._may_log("skipped"):
            log.info("a checkpoint was not %s, since that may not pay: %s", PARTICIPLES[direction], rates)

    def pause(self) -> None:
        """A store that has kept jobs waiting in vain is not read for a while."""
        self._paused_until = time.monotonic() + PAUSE_SECONDS

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def _may_log(self, subject: str) -> bool:
        if time.monotonic() < self._quiet_until.get(subject, 0):
            return False
        self._quiet_until[subject] = time.monotonic() + LOG_EVERY_SECONDS
        return True
