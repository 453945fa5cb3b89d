"""A worker's lease, renewed from a thread, since one step may outlast it."""

import logging
import os
import socket
import threading

from prefixq.store import leases
from prefixq.store.database import Database

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, database: Database, model_pk: int, seconds: float) -> None:
        self._database = database
        self._seconds = seconds
        with database.write() as connection:
            self.pk = leases.take(connection, model_pk, seconds, f"{socket.gethostname()}:{os.getpid()}")
        self.lost = False
        self._ended = threading.Event()
        threading.Thread(target=self._renew, daemon=True).start()

    def end(self, *, crashed: bool) -> None:
        """Queue the lease's jobs again at once."""
        self._ended.set()
        with self._database.write() as connection:
            leases.revoke(connection, self.pk, crashed=crashed)

    def _renew(self) -> None:
        while not self.lost and not self._ended.wait(self._seconds / 4):
            try:
                with self._database.write() as connection:
                    self.lost = not leases.renew(connection, self.pk, self._seconds)
            except Exception as error:
                log.warning("the lease could not be renewed (%s); trying again", type(error).__name__)
