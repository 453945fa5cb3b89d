"""A dispatcher's lease, and the start of slices in such a way that a crash can be laid to its cause."""

import logging
import threading
import time

from sqlalchemy import Connection

from prefixq.store import dispatchers
from prefixq.store.database import Database
from prefixq_worker.dispatch.task import Task

log = logging.getLogger(__name__)

LEASE_SECONDS = 10.0
"""What a dead dispatcher held waits so long for another."""
SHORTEST_LEASE_SECONDS = 3.0
"""It is renewed only once a second."""
CONTACT_SECONDS = 3.0
"""After an outage, every live dispatcher has renewed its lease within this time."""


class Stopped(Exception):
    """The dispatcher has given up its lease for good."""


class Lease:
    """Is taken when it is first needed, and again after it was revoked. Any thread may use it."""

    def __init__(self, database: Database, scope: str, seconds: float) -> None:
        self._database = database
        self._scope = scope
        self._seconds = min(max(seconds, SHORTEST_LEASE_SECONDS), LEASE_SECONDS)
        self._pk: int | None = None
        self._taking = threading.Lock()
        self._is_stopped = False
        self._renewed_at = -float("inf")
        self._in_contact_since = 0.0

        self._starting = threading.Lock()
        self._running: list[Task] = []
        self._suspect: Task | None = None
        """The task that the lease's row names, or may still name."""

    def key(self) -> int:
        """Raises Stopped after `give_up`."""
        with self._taking:
            if self._is_stopped:
                raise Stopped
            if self._pk is None:
                with self._database.write() as connection:
                    pk = dispatchers.take(connection, self._scope, self._seconds)
                self._pk = pk
            return self._pk

    def lock(self, connection: Connection, pk: int) -> bool:
        """Keep the lease from being revoked in this transaction. If it was, return False, and `key` takes another."""
        is_current = dispatchers.lock(connection, pk)
        if not is_current:
            self._forget(pk)
        return is_current

    def renew(self) -> None:
        """Renew this lease, and revoke those of dispatchers that have died. Call it every second.

        A lease may have expired only because the database was away. So none is revoked until this dispatcher has
        reached the database without a break for `CONTACT_SECONDS`.
        """
        pk = self.key()
        try:
            with self._database.write() as connection:
                is_current = dispatchers.renew(connection, pk, self._seconds)
                expired = dispatchers.expired(connection, self._scope)
        except Exception:
            self._renewed_at = -float("inf")
            raise
        if not is_current:
            self._forget(pk)
        now = time.monotonic()
        if now - self._renewed_at > LEASE_SECONDS / 4:
            self._in_contact_since = now
        self._renewed_at = now
        if now - self._in_contact_since < CONTACT_SECONDS:
            return
        for dead_pk in expired:
            log.warning("a dispatcher's lease has expired; a crash counts against what it was working on")
            with self._database.write() as connection:
                dispatchers.revoke(connection, dead_pk, crashed=True)

    def give_up(self) -> None:
        """Free all that the lease holds, and count no crash. Safe to repeat."""
        with self._taking:
            self._is_stopped = True
            pk = self._pk
            self._pk = None
        if pk is not None:
            with self._database.write() as connection:
                dispatchers.revoke(connection, pk, crashed=False)

    def start_slice(self, task: Task, suspect_id: str | None) -> None:
        """Resume a task. A suspect's slice runs alone, with its id in the lease's row, and has ended on return.

        It does not end by the clock, so every attempt has the same slices. One that stalls is not waited for.
        """
        with self._starting:
            self._clear_suspect()
            self._running = [other for other in self._running if other.is_running]
            if suspect_id is not None:
                for other in self._running:
                    other.wait()
                self._suspect = task
                self._name_suspect(suspect_id, task.slices + 1)
            task.resume(by_clock=suspect_id is None)
            self._running.append(task)
            if suspect_id is not None:
                task.wait()
                self._clear_suspect()

    def _forget(self, pk: int) -> None:
        if self._pk == pk:
            self._pk = None

    def _clear_suspect(self) -> None:
        if self._suspect is not None and not self._suspect.is_running:
            self._name_suspect(None, None)
            self._suspect = None

    def _name_suspect(self, suspect_id: str | None, slice_number: int | None) -> None:
        pk = self.key()
        with self._database.write() as connection:
            dispatchers.name_suspect(connection, pk, suspect_id, slice_number)
