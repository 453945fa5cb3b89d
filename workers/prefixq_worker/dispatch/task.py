"""A piece of the dispatcher's work, which runs a slice at a time."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefixq_worker.dispatch.poller import attempt

SLICE_BYTES = 8 << 20
SLICE_SECONDS = 0.25
ITEM_BYTES = 2048
"""What a line, job or result counts for beside its own bytes."""
STALL_SECONDS = 30.0
"""A slice that runs so long is stuck, as on a file that never answers. It no longer keeps others from starting."""


class Abandoned(BaseException):
    """Unwinds the work of an abandoned task. It is no Exception, so that no handler takes it for a failure."""


class Task:
    """Runs `work` in a thread of its own, so that the work keeps its place and can block without holding up others.

    The work calls `spend` as it goes, and `pause` once the slice `is_spent`. It must hold no database connection then,
    and nothing large. `charge` is told the size of each slice that ends, as a fraction of a full one.
    """

    def __init__(
        self, priority: int, tenant: str, work: Callable[["Task"], None], charge: Callable[[str, float], None]
    ) -> None:
        self.priority = priority
        self.tenant = tenant
        self.slices = 0
        """How many it has begun."""
        self.is_running = False
        self.is_done = False
        self.is_abandoned = False
        self.has_failed = False
        """Whether the work has raised an error, which was logged."""
        self._work = work
        self._charge = charge
        self._changed = threading.Condition()
        self._began_at = 0.0
        self._spent_bytes = 0
        self._by_clock = True
        self._reading_since = float("inf")

    @property
    def is_paused(self) -> bool:
        return not self.is_running and not self.is_done

    @property
    def is_stalled(self) -> bool:
        return self.is_running and self._seconds() > STALL_SECONDS

    @property
    def is_stalled_reading(self) -> bool:
        """Whether it is a file that does not answer, and not the database."""
        return time.monotonic() - self._reading_since > STALL_SECONDS

    @property
    def is_spent(self) -> bool:
        return self._spent_bytes >= SLICE_BYTES or (self._by_clock and self._seconds() >= SLICE_SECONDS)

    def resume(self, *, by_clock: bool) -> None:
        """Begin the next slice of a task that `is_paused`. Its bytes end it and, `by_clock`, its time does too."""
        with self._changed:
            self._by_clock = by_clock
            self._began_at = time.monotonic()
            self._spent_bytes = 0
            self.is_running = True
            self.slices += 1
            self._changed.notify_all()
        if self.slices == 1:
            threading.Thread(target=self._run, daemon=True).start()  # An executor would hold up the process's exit.

    def wait(self, seconds: float = float("inf")) -> None:
        """Wait at most so long for the running slice to end, and not beyond the moment when it counts as stalled."""
        with self._changed:
            self._changed.wait_for(lambda: not self.is_running, min(seconds, STALL_SECONDS - self._seconds()))

    def abandon(self) -> None:
        """Make the work end where it has paused, or where it next does."""
        with self._changed:
            self.is_abandoned = True
            self._changed.notify_all()

    def spend(self, size: int) -> None:
        """Count an item of so many bytes against the slice."""
        self._spent_bytes += size + ITEM_BYTES

    def pause(self) -> None:
        """End the slice, and return when the next one begins. Raises Abandoned if none will."""
        self._end_slice()
        with self._changed:
            self._changed.wait_for(lambda: self.is_running or self.is_abandoned)
        if self.is_abandoned:
            raise Abandoned

    def spend_and_yield(self, size: int) -> None:
        """Count an item that is done with, and pause if the slice is then spent."""
        self.spend(size)
        if self.is_spent:
            self.pause()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Mark a block in which the work waits for its input file."""
        self._reading_since = time.monotonic()
        try:
            yield
        finally:
            self._reading_since = float("inf")

    def _run(self) -> None:
        try:
            self.has_failed = not attempt(self._work_to_the_end)
        except Abandoned:
            pass
        finally:
            self.is_done = True
            self._end_slice()

    def _work_to_the_end(self) -> bool:
        self._work(self)
        return True

    def _end_slice(self) -> None:
        if self.is_running:
            self._charge(self.tenant, max(self._spent_bytes / SLICE_BYTES, self._seconds() / SLICE_SECONDS))
        with self._changed:
            self.is_running = False
            self._changed.notify_all()

    def _seconds(self) -> float:
        return time.monotonic() - self._began_at
