"""The lease under which a worker holds its jobs."""

import logging
import os
import socket
import time
from collections.abc import Collection

from prefixq.store import leases
from prefixq.store.database import Database

log = logging.getLogger(__name__)

RENEWALS_PER_TERM = 4
RETRY_SECONDS = 1.0


class Lease:
    """A worker's current lease. `pk` changes when it is replaced. For one thread at a time."""

    def __init__(self, database: Database, model_pk: int, seconds: float) -> None:
        self._database = database
        self._model_pk = model_pk
        self._seconds = seconds
        self._interval = seconds / RENEWALS_PER_TERM
        self._worker_name = f"{socket.gethostname()}:{os.getpid()}"
        self.renewal_due_at = time.monotonic() + self._interval
        """By `time.monotonic`."""
        self.expired = False
        """Whether a renewal came too late. The lease must then be replaced."""
        with database.write() as connection:
            self.pk = leases.take(connection, model_pk, seconds, self._worker_name)

    def renew_if_due(self) -> None:
        """Never raises. A renewal that fails is due again within a second."""
        now = time.monotonic()
        if now < self.renewal_due_at:
            return
        try:
            with self._database.write() as connection:
                renewed = leases.renew(connection, self.pk, self._seconds)
        except Exception as error:
            log.warning("the lease could not be renewed (%s); trying again", type(error).__name__)
            self.renewal_due_at = time.monotonic() + min(RETRY_SECONDS, self._interval)
        else:
            self.expired = not renewed
            self.renewal_due_at = now + self._interval

    def replace(self, crashed_job_pks: Collection[int] | None) -> None:
        """End the lease as `end` does, and take a new one in the same transaction."""
        now = time.monotonic()
        with self._database.write() as connection:
            leases.revoke(connection, self.pk, crashed=crashed_job_pks is not None, blamed=crashed_job_pks)
            new_pk = leases.take(connection, self._model_pk, self._seconds, self._worker_name)
        self.pk = new_pk
        self.expired = False
        self.renewal_due_at = now + self._interval

    def end(self, crashed_job_pks: Collection[int] | None) -> None:
        """Queue all of the lease's jobs again. After a crash, it counts against `crashed_job_pks` and no others."""
        with self._database.write() as connection:
            leases.revoke(connection, self.pk, crashed=crashed_job_pks is not None, blamed=crashed_job_pks)
