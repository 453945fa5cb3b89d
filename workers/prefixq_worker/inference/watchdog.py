"""Ends a worker whose step never returns. Its lease is renewed from a thread, and would keep its jobs for ever."""

import logging
import os
import threading
import time

log = logging.getLogger(__name__)

STALLED = 4


class Watchdog:
    """Watches the time spent inside `with`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: float | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self._since = None

    def _watch(self) -> None:
        while (since := self._since) is None or time.monotonic() < since + self._seconds:
            time.sleep(min(1, self._seconds / 4))
        log.error(
            "a step has taken more than %g s; ending. If the model is that slow, raise --stall-seconds", self._seconds
        )
        os._exit(STALLED)
