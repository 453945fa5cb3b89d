"""The tasks that need no weights. Each does a bounded amount of work, and returns whether more may be due."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from prefixq.store import batches, files, leases, overview, results, retention
from prefixq.store.columns import Record
from prefixq.store.database import Database, failure_reason
from prefixq.store.folder import Folder
from prefixq.store.models import SERVICE
from prefixq_worker.dispatch.finalize import finalize
from prefixq_worker.dispatch.prepare import SLICE_LINES, early_ending, prepare_batch, prepare_received, validate
from prefixq_worker.dispatch.prompter import Prompters

log = logging.getLogger(__name__)

MOST_BACKGROUND_TASKS = 4
BACKGROUND_POLL_SECONDS = 0.02
OUTAGE_SECONDS = 10
"""If no dispatcher has swept for so long, the database may have been away."""
TIDY_SECONDS = 60
PARTIAL_SECONDS = 86400
"""A partly written file of this age was left by a process that was killed."""


class Dispatcher:
    """Does the work around the jobs of one scope. Several dispatchers may work on one database.

    Different tasks may run side by side, so that a huge file delays neither single jobs nor the sweep. Each task may
    run in only one thread at a time.
    """

    def __init__(self, database: Database, contents: Folder, scope: str, retention_seconds: float | None) -> None:
        self._database = database
        self._contents = contents
        self._scope = scope
        self._retention = retention_seconds
        self._prompters = Prompters(database)
        self._preparing: dict[int, Iterator[bool]] = {}
        """By batch: the generator that prepares its next slice of lines."""
        self._in_background: dict[int, Future[None]] = {}
        """By batch: its validation or finalization, while that runs."""
        self._next_tidy = 0.0
        self.last_error: Exception | None = None
        """Why a batch failed to advance in the latest round. It is tried again."""

    def prepare_jobs(self) -> bool:
        """Tokenise and queue some of the jobs that were submitted singly."""
        return prepare_received(self._database, self._prompters, self._scope)

    def advance_batches(self) -> bool:
        """Take each unfinished batch one step further. An error in one is logged, and holds up no other."""
        with self._database.read() as connection:
            unfinished = batches.unfinished(connection, self._scope)
        open_pks = {batch.pk for batch in unfinished}
        self._preparing = {pk: slices for pk, slices in self._preparing.items() if pk in open_pks}
        self._in_background = {pk: future for pk, future in self._in_background.items() if pk in open_pks}

        progressed = False
        last_error = None
        for batch in unfinished:
            try:
                progressed |= self._advance(batch)
            except Exception as error:
                self._preparing.pop(batch.pk, None)
                last_error = error
                message = "%s cannot advance, and will be tried again: %s"
                log.error(message, batch.id, failure_reason(error), extra={"fields": {"batch": batch.id}})
        self.last_error = last_error
        return progressed

    def sweep(self) -> bool:
        """Queue the jobs of expired leases again. That counts as a crash, unless the database itself was away."""
        with self._database.read() as connection:
            expired = leases.expired(connection, self._scope)
            since_sweep = overview.since_sweep(connection)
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
        """Remove the contents of deleted and expired files, and whatever is past its retention."""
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
                more_is_due = retention.remove_old(connection, self._retention)
            if more_is_due:
                return True
        self._next_tidy = time.monotonic() + min(TIDY_SECONDS, self._retention or TIDY_SECONDS)
        self._contents.delete_partial(time.time() - PARTIAL_SECONDS)
        return False

    def _advance(self, batch: Record) -> bool:
        if batch.pk in self._in_background:
            self._wait_for_background(batch)
            return True
        if batch.status == "validating":
            return self._start_in_background(validate, batch)
        if batch.completed + batch.failed == batch.total:
            return self._start_in_background(finalize, batch)
        ending = early_ending(batch)
        if ending:
            with self._database.write() as connection:
                ended_jobs = results.end_open_jobs(connection, batch.pk, ending, SLICE_LINES)
            if ended_jobs:
                return True
        if batch.prepared == batch.total:
            self._preparing.pop(batch.pk, None)  # Closes its file.
            return False
        try:
            self._prepare_slice(batch)
        except FileNotFoundError:
            if not ending:  # The file may come back, as a folder that is mounted late does.
                raise
            with self._database.write() as connection:
                batches.forgo_unprepared(connection, batch.pk)
        return True

    def _prepare_slice(self, batch: Record) -> None:
        if batch.pk not in self._preparing:
            self._preparing[batch.pk] = prepare_batch(self._database, self._contents, self._prompters, batch)
        prepared_a_slice = next(self._preparing[batch.pk], False)
        if not prepared_a_slice:
            del self._preparing[batch.pk]

    def _start_in_background(self, task: Callable[[Database, Folder, Record], None], batch: Record) -> bool:
        """Run a task that goes through a whole file in a thread of its own. Returns False if too many are running."""
        if len(self._in_background) >= MOST_BACKGROUND_TASKS:
            return False
        future: Future[None] = Future()

        def run() -> None:
            try:
                task(self._database, self._contents, batch)
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        self._in_background[batch.pk] = future
        threading.Thread(target=run, daemon=True).start()  # An executor's threads would hold up the process's exit.
        self._wait_for_background(batch)
        return True

    def _wait_for_background(self, batch: Record) -> None:
        """Wait briefly for the batch's task. If it has ended, forget it, and raise what it raised."""
        if wait([self._in_background[batch.pk]], BACKGROUND_POLL_SECONDS).done:
            self._in_background.pop(batch.pk).result()
