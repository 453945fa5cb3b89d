"""The lease under which a worker holds its jobs."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Collection

from prefixq.store import leases
from prefixq.store.database import Database, failure_reason

log = logging.getLogger(__name__)

RENEWALS_PER_TERM = 4
RETRY_SECONDS = 1.0


class Lease:
    """A worker's current lease. `pk` changes when it is replaced.

    It is renewed from a thread of its own, with its own connection, so that a commit which waits for a lock does not
    let it expire. All else belongs to one other thread.
    """

    def __init__(self, database: Database, model_pk: int, seconds: float) -> None:
        self._database = database
        self._model_pk = model_pk
        self._seconds = seconds
        self._interval = seconds / RENEWALS_PER_TERM
        self._worker_name = f"{socket.gethostname()}:{os.getpid()}"
        self._ended = threading.Event()
        self._expired_pk: int | None = None
        """The last lease whose renewal came too late. Only `renew` writes it."""
        with database.write() as connection:
            self.pk = leases.take(connection, model_pk, seconds, self._worker_name)

    @property
    def expired(self) -> bool:
        """Whether the lease must be replaced."""
        return self._expired_pk == self.pk

    def keep_renewing(self, on_expired: Callable[[], None]) -> None:
        """Start the thread that renews until `end`. It calls `on_expired` whenever it finds the lease expired."""

        def run() -> None:
            wait_seconds = self._interval
            while not self._ended.wait(wait_seconds):
                wait_seconds = self.renew()
                if self.expired:
                    on_expired()

        threading.Thread(target=run, name="lease", daemon=True).start()

    def renew(self) -> float:
        """Return the seconds until the next renewal, which follows soon if this one fails. Never raises."""
        pk = self.pk
        try:
            with self._database.write() as connection:
                renewed = leases.renew(connection, pk, self._seconds)
        except Exception as error:
            log.warning("the lease could not be renewed (%s); trying again", failure_reason(error))
            return min(RETRY_SECONDS, self._interval)
        if not renewed:
            self._expired_pk = pk
        return self._interval

    def replace(self, crashed_job_pks: Collection[int] | None) -> None:
        """End the lease as `end` does, and take a new one in the same transaction."""
        with self._database.write() as connection:
            leases.revoke(connection, self.pk, crashed=crashed_job_pks is not None, blamed=crashed_job_pks)
            new_pk = leases.take(connection, self._model_pk, self._seconds, self._worker_name)
        self.pk = new_pk

    def end(self, crashed_job_pks: Collection[int] | None) -> None:
        """Queue all of the lease's jobs again. After a crash, it counts against `crashed_job_pks` and no others."""
        self._ended.set()
        with self._database.write() as connection:
            leases.revoke(connection, self.pk, crashed=crashed_job_pks is not None, blamed=crashed_job_pks)
