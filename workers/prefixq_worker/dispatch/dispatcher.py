"""The tasks that need no weights. Each takes one bounded step and says whether there may be more to do."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from prefixq.store import batches, files, leases, overview, results, retention
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq.store.models import SERVICE
from prefixq_worker.dispatch.finalize import finalize
from prefixq_worker.dispatch.prepare import SLICE_LINES, early_ending, prepare_batch, prepare_received, validate
from prefixq_worker.dispatch.prompter import Prompters

log = logging.getLogger(__name__)

MOST_ASIDE = 4
ASIDE_POLL_SECONDS = 0.02
OUTAGE_SECONDS = 10
TIDY_SECONDS = 60
PARTIAL_SECONDS = 86400


class Dispatcher:
    """The tasks may run side by side, so that a huge file delays neither single jobs nor the sweep, but each in one
    thread at a time. Several dispatchers may work on one database."""

    def __init__(self, database: Database, contents: Folder, scope: str, retention_seconds: float | None) -> None:
        self._database, self._contents, self._scope, self._retention = database, contents, scope, retention_seconds
        self._prompters = Prompters(database)
        self._preparing: dict[int, Iterator[None]] = {}
        self._running: dict[int, Future[None]] = {}
        self._next_tidy = 0.0
        self.last_error: Exception | None = None
        """Why a batch failed to advance in the latest round. It is tried again."""

    def prepare_jobs(self) -> bool:
        return prepare_received(self._database, self._prompters, self._scope)

    def advance_batches(self) -> bool:
        with self._database.read() as connection:
            unfinished = batches.unfinished(connection, self._scope)
        self._preparing = {batch.pk: self._preparing[batch.pk] for batch in unfinished if batch.pk in self._preparing}
        open_pks = {batch.pk for batch in unfinished}
        self._running = {pk: future for pk, future in self._running.items() if pk in open_pks}
        progressed, last_error = False, None
        for batch in unfinished:
            try:
                progressed |= self._advance(batch)
            except Exception as error:
                self._preparing.pop(batch.pk, None)
                last_error, fields = error, {"batch": batch.id}
                reason = str(getattr(error, "orig", error)).partition("\n")[0] or repr(error)
                log.error("%s cannot advance, and will be tried again: %s", batch.id, reason, extra={"fields": fields})
        self.last_error = last_error
        return progressed

    def sweep(self) -> bool:
        """Take jobs back from silent workers."""
        with self._database.read() as connection:
            expired, since_sweep = leases.expired(connection, self._scope), overview.since_sweep(connection)
        # If nobody could sweep, the database may have been away, and then no worker could renew.
        outage = self._scope == SERVICE and (since_sweep or 0) > OUTAGE_SECONDS
        for lease_pk in expired:
            log.warning("a worker's lease has expired; its jobs are queued again")
            with self._database.write() as connection:
                leases.revoke(connection, lease_pk, crashed=not outage)
        if self._scope == SERVICE:
            with self._database.write() as connection:
                overview.note_sweep(connection)
        return False

    def tidy(self) -> bool:
        """Remove files that are due, and what is past its retention."""
        with self._database.read() as connection:
            purgeable = files.purgeable(connection, self._scope)
        for file_id in purgeable:
            self._contents.delete(file_id)
        if purgeable:
            with self._database.write() as connection:
                files.mark_purged(connection, purgeable)
        if time.monotonic() < self._next_tidy:
            return False
        if self._retention:
            with self._database.write() as connection:
                if retention.remove_old(connection, self._retention):
                    return True
        self._next_tidy = time.monotonic() + min(TIDY_SECONDS, self._retention or TIDY_SECONDS)
        self._contents.delete_partial(time.time() - PARTIAL_SECONDS)
        return False

    def _aside(self, task: Callable[[Database, Folder, Record], None], batch: Record) -> bool:
        """These go through a whole file, so each runs in a thread of its own, and other batches go on meanwhile."""
        if len(self._running) < MOST_ASIDE:
            future = self._running[batch.pk] = Future()

            def run() -> None:
                try:
                    task(self._database, self._contents, batch)
                    future.set_result(None)
                except Exception as error:
                    future.set_exception(error)

            threading.Thread(target=run, daemon=True).start()
            return self._advance(batch)
        return False

    def _advance(self, batch: Record) -> bool:
        if future := self._running.get(batch.pk):
            if wait([future], ASIDE_POLL_SECONDS).done:
                self._running.pop(batch.pk).result()
            return True
        if batch.status == "validating":
            return self._aside(validate, batch)
        if batch.completed + batch.failed == batch.total:
            return self._aside(finalize, batch)
        if ending := early_ending(batch):
            with self._database.write() as connection:
                if results.end_open_jobs(connection, batch.pk, ending, SLICE_LINES):
                    return True
        if batch.prepared == batch.total:
            self._preparing.pop(batch.pk, None)  # Closes its file.
            return False
        if batch.pk not in self._preparing:
            self._preparing[batch.pk] = prepare_batch(self._database, self._contents, self._prompters, batch)
        try:
            if next(self._preparing[batch.pk], True):
                del self._preparing[batch.pk]
        except FileNotFoundError:
            if not ending:  # It may come back, as a folder that is mounted late does.
                raise
            with self._database.write() as connection:
                batches.forgo_unprepared(connection, batch.pk)
        return True
