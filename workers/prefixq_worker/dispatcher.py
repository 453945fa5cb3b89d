"""Runs the tasks that need no weights, in threads that poll the database."""

import logging
import threading
from collections.abc import Callable, Iterator

from prefixq.store import batches, results
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq_worker.finalize import finalize
from prefixq_worker.prepare import SLICE_LINES, early_ending, prepare_batch, prepare_received, validate
from prefixq_worker.prompter import Prompters
from prefixq_worker.sweep import sweep

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class Dispatcher:
    """Single jobs, batches and the sweep each have a thread, so that a huge file delays neither of the others."""

    def __init__(self, database: Database, contents: Folder, scope: str) -> None:
        self._database = database
        self._contents = contents
        self._scope = scope
        self._prompters = Prompters(database)
        self._preparing: dict[int, Iterator[None]] = {}
        self._stopping = False
        self._wake_ups = [threading.Event(), threading.Event()]
        self._threads = [
            threading.Thread(target=self._poll, args=arguments, daemon=True)
            for arguments in (
                (lambda: prepare_received(database, self._prompters, scope), self._wake_ups[0]),
                (self._advance_batches, self._wake_ups[1]),
                (lambda: sweep(database, contents, scope), threading.Event()),
            )
        ]
        self.last_error: Exception | None = None
        """Why a batch failed to advance in the latest round. It is tried again."""

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        """A hint that there is work. Without it, the next poll finds the work."""
        for wake_up in self._wake_ups:
            wake_up.set()

    def stop(self) -> None:
        """Waits for no long task: each is safe to abandon at any point."""
        self._stopping = True
        self.wake()

    def _poll(self, task: Callable[[], bool | None], wake_up: threading.Event) -> None:
        while not self._stopping:
            wake_up.clear()
            try:
                if task():
                    continue
            except Exception:
                log.exception("a background task failed, and will be tried again")
            wake_up.wait(POLL_SECONDS)

    def _advance_batches(self) -> bool:
        with self._database.read() as connection:
            unfinished = batches.unfinished(connection, self._scope)
        progressed, last_error = False, None
        for batch in unfinished:
            try:
                progressed |= self._advance(batch)
            except Exception as error:
                self._preparing.pop(batch.pk, None)
                last_error = error
                log.error("%s cannot advance, and will be tried again: %r", batch.id, error)
        self.last_error = last_error
        return progressed

    def _advance(self, batch: Record) -> bool:
        """Take one bounded step. Returns whether there was one to take."""
        if batch.status == "validating":
            validate(self._database, self._contents, batch)
            return True
        if batch.completed + batch.failed == batch.total:
            self._preparing.pop(batch.pk, None)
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
