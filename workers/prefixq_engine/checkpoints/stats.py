"""What became of reads and writes, for metrics and the log."""

import logging
import time
from collections import Counter, defaultdict

log = logging.getLogger(__name__)

OUTCOMES = {"read": ("ok", "rejected", "failed"), "write": ("ok", "dropped", "full", "failed")}
WARN_EVERY_SECONDS = 60
PAUSE_SECONDS = 60


class TransferStats:
    def __init__(self) -> None:
        self.outcomes: Counter[tuple[str, str]] = Counter()
        self.bytes: Counter[str] = Counter()
        self.seconds: dict[str, float] = defaultdict(float)
        self._quiet_until: dict[tuple[str, str], float] = {}
        self._paused_until = 0.0

    def count(self, direction: str, outcome: str, cause: object = None, size: int = 0, seconds: float = 0) -> None:
        """Counts one try. A `cause` of failure is logged, at most once a minute for each outcome."""
        self.outcomes[direction, outcome] += 1
        self.bytes[direction] += size
        self.seconds[direction] += seconds
        if cause is not None and time.monotonic() >= self._quiet_until.get((direction, outcome), 0):
            self._quiet_until[direction, outcome] = time.monotonic() + WARN_EVERY_SECONDS
            reason = (str(cause) or type(cause).__name__).partition("\n")[0]
            done = "read" if direction == "read" else "written"
            log.warning("a checkpoint was not %s (%s); jobs go on", done, reason)

    def pause(self) -> None:
        """A store that has kept jobs waiting in vain is not read for a while."""
        self._paused_until = time.monotonic() + PAUSE_SECONDS

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until
