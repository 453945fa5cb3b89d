"""Whether restoring a checkpoint is faster than prefilling its tokens, by the rates measured lately."""

import math
import time
from collections import deque
from collections.abc import Callable
from statistics import median_high

LEAST_ROWS = 512
"""A smaller step is bound by memory, and says little about the prefill rate."""
RECENT_STEPS = 15
RECENT_TRANSFERS = 3
FORGET_SECONDS = 600
"""An older transfer says nothing about the store."""
WRITE_MARGIN = 2
"""A write costs something too, so its checkpoint must restore so many times faster than it prefills."""
FIRST_BURST_BYTES = 256 << 20
"""Until the store's rate is known, no more than this waits to be written, unless it is a single checkpoint."""
PROBE_SECONDS = 60
PROBE_SHARE = 0.05
"""A probe is a transfer that is not expected to pay, and measures the store again. Probes are at least
PROBE_SECONDS apart, and take at most this share of the time."""


class StoreRate:
    """The bytes a second of one direction."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._recent: deque[tuple[float, float]] = deque(maxlen=RECENT_TRANSFERS)
        """The time and the rate of each."""
        self._measured_at = clock()

    def count(self, size: int, seconds: float) -> None:
        if size and seconds > 0:
            self._measured_at = self._clock()
            self._recent.append((self._measured_at, size / seconds))

    def current(self) -> float | None:
        rates = [rate for at, rate in self._recent if self._clock() - at < FORGET_SECONDS]
        return median_high(rates) if rates else None

    def probe_is_due(self, expected_seconds: float) -> bool:
        return self._clock() - self._measured_at >= max(PROBE_SECONDS, expected_seconds / PROBE_SHARE)


class Payoff:
    """Until a large step has been counted, everything pays. It belongs to the engine's thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.reads = StoreRate(clock)
        self.writes = StoreRate(clock)
        self._prefill_rates: deque[float] = deque(maxlen=RECENT_STEPS)

    def count_step(self, rows: int, seconds: float) -> None:
        if rows >= LEAST_ROWS and seconds > 0:
            self._prefill_rates.append(rows / seconds)

    def should_read(self, tokens: int, size: int) -> bool:
        """Takes the tokens that a checkpoint adds to those in memory, and the bytes that hold them."""
        restore_rate = self._restore_rate()
        if restore_rate is None:
            return True
        seconds = size / restore_rate
        return seconds < self._prefill_seconds(tokens) or self.reads.probe_is_due(seconds)

    def should_write(self, tokens: int, size: int, pending_bytes: int) -> bool:
        """Takes what a checkpoint adds to the nearest one, and the bytes that wait to be written."""
        if not self._prefill_rates:
            return True
        restore_rate = self._restore_rate()
        if restore_rate is None:
            return pending_bytes == 0 or pending_bytes + size <= FIRST_BURST_BYTES
        seconds = size / restore_rate
        if WRITE_MARGIN * seconds < self._prefill_seconds(tokens):
            return True
        return pending_bytes == 0 and self.writes.probe_is_due(seconds)

    def describe(self, tokens: int, size: int) -> str:
        """Both rates, and what they mean for one checkpoint. Call it only for one that was turned down."""
        prefill_rate = median_high(self._prefill_rates)
        prefill = f"its {tokens:,} tokens prefill in {tokens / prefill_rate:.3f} s at {prefill_rate:,.0f} tokens/s"
        rate = self._restore_rate()
        if rate is None:
            return f"{prefill}, and the store's rate is still being measured"
        return f"{prefill}, and restore in {size / rate:.3f} s at {rate / 1e6:,.1f} MB/s"

    def _restore_rate(self) -> float | None:
        return self.reads.current() or self.writes.current()

    def _prefill_seconds(self, tokens: int) -> float:
        """The median passes over a step that had to compile a kernel."""
        return tokens / median_high(self._prefill_rates) if self._prefill_rates else math.inf
