"""Keeps asking whether the broker takes messages, so that a process knows it before it has one to send."""

import logging
import threading
import time
from typing import Any

from celery import Celery

log = logging.getLogger(__name__)

PROBE_SECONDS = 2
KEY_SECONDS = 60
WARN_EVERY_SECONDS = 30


class BrokerWatch:
    """Writes a key every few seconds, from a thread. A Redis that is full or read-only would still answer a ping."""

    def __init__(self, app: Celery, key: str) -> None:
        self._app = app
        self._key = key
        self._channel: Any = None
        self._is_up = False
        self._probed = threading.Event()
        self._quiet_until = 0.0
        threading.Thread(target=self._run, name="broker watch", daemon=True).start()

    def is_up(self) -> bool:
        """Return whether the latest write succeeded. It waits only for the very first."""
        self._probed.wait()
        return self._is_up

    def warn(self, error: Exception) -> None:
        """Log why the broker failed, unless that was done a moment ago."""
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + WARN_EVERY_SECONDS
            log.warning("the broker cannot be reached (%s); jobs are kept, and wait", error)

    def _run(self) -> None:
        while True:
            self._is_up = self._probe()
            self._probed.set()
            time.sleep(PROBE_SECONDS)

    def _probe(self) -> bool:
        try:
            if self._channel is None:
                self._channel = self._connect()
            self._channel.client.set(self._key, "", ex=KEY_SECONDS)
        except Exception as error:
            self.warn(error)
            self._channel = None
            return False
        return True

    def _connect(self) -> Any:
        connection = self._app.connection_for_write()
        connection.ensure_connection(max_retries=max(0, len(connection.alt) - 1), interval_start=0)
        return connection.default_channel
