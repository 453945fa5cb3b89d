"""Ends a worker whose step never returns. Its database thread would otherwise renew the lease for ever."""

import logging
import os
import threading
import time

log = logging.getLogger(__name__)

STALLED_EXIT_STATUS = 4


class Watchdog:
    """Ends the process if one `with` block takes more than `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def __enter__(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def __exit__(self, *exception: object) -> None:
        self._deadline = None

    def _watch(self) -> None:
        while not self._is_overdue():
            time.sleep(min(1, self._seconds / 4))
        message = "a step has taken more than %g s; ending. If the model is that slow, raise --stall-seconds"
        log.error(message, self._seconds)
        os._exit(STALLED_EXIT_STATUS)

    def _is_overdue(self) -> bool:
        deadline = self._deadline  # Read once, since the watched thread may clear it.
        return deadline is not None and time.monotonic() >= deadline
