"""The tasks that need no weights. Each takes one bounded step and says whether there may be more to do."""

import logging
import time
from collections.abc import Iterator

from prefixq.store import batches, files, leases, overview, results, retention
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq.store.models import SERVICE
from prefixq_worker.finalize import finalize
from prefixq_worker.prepare import SLICE_LINES, early_ending, prepare_batch, prepare_received, validate
from prefixq_worker.prompter import Prompters

log = logging.getLogger(__name__)

TIDY_SECONDS = 60
PARTIAL_SECONDS = 86400


class Dispatcher:
    """The tasks may run side by side, so that a huge file delays neither single jobs nor the sweep, but each in one
    thread at a time. Several dispatchers may work on one database."""

    def __init__(self, database: Database, contents: Folder, scope: str, retention_seconds: float | None) -> None:
        self._database, self._contents, self._scope, self._retention = database, contents, scope, retention_seconds
        self._prompters = Prompters(database)
        self._preparing: dict[int, Iterator[None]] = {}
        self._next_tidy = 0.0
        self.last_error: Exception | None = None
        """Why a batch failed to advance in the latest round. It is tried again."""

    def prepare_jobs(self) -> bool:
        return prepare_received(self._database, self._prompters, self._scope)

    def advance_batches(self) -> bool:
        with self._database.read() as connection:
            unfinished = batches.unfinished(connection, self._scope)
        self._preparing = {batch.pk: self._preparing[batch.pk] for batch in unfinished if batch.pk in self._preparing}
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
            expired = leases.expired(connection, self._scope)
        for lease_pk in expired:
            log.warning("a worker's lease has expired; its jobs are queued again")
            with self._database.write() as connection:
                leases.revoke(connection, lease_pk, crashed=True)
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

    def _advance(self, batch: Record) -> bool:
        if batch.status == "validating":
            validate(self._database, self._contents, batch)
            return True
        if batch.completed + batch.failed == batch.total:
            finalize(self._database, self._contents, batch)
            return True
        if ending := early_ending(batch):
            with self._database.write() as connection:
                if results.end_open_jobs(connection, batch.pk, ending, SLICE_LINES):
                    return True
        if batch.prepared == batch.total:
            return False
        if batch.pk not in self._preparing:
            self._preparing[batch.pk] = prepare_batch(self._database, self._contents, self._prompters, batch)
        if next(self._preparing[batch.pk], True):
            del self._preparing[batch.pk]
        return True
