"""The work that needs no weights. Each method does a bounded amount, and returns whether more may be due."""

import logging
import threading
import time
from contextlib import suppress

from prefixq.store import files, leases, overview, retention
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq.store.models import SERVICE
from prefixq_worker.dispatch.lease import LEASE_SECONDS, Lease, Stopped
from prefixq_worker.dispatch.open_batches import OpenBatches
from prefixq_worker.dispatch.poller import attempt
from prefixq_worker.dispatch.prompter import Prompters
from prefixq_worker.dispatch.single_jobs import SingleJobs
from prefixq_worker.dispatch.webhook import Webhook, WebhookSender

log = logging.getLogger(__name__)

STOP_SECONDS = 5
OUTAGE_SECONDS = 10
"""If no dispatcher has swept for so long, the database may have been away."""
TIDY_SECONDS = 60
PARTIAL_SECONDS = 86400
"""A partly written file of this age was left by a process that was killed."""


class Dispatcher:
    """Does the work around the jobs of one scope. Several dispatchers may work on one database.

    Different methods may run side by side, so that a huge file delays neither single jobs nor the sweep. Each may
    run in only one thread at a time.
    """

    def __init__(
        self,
        database: Database,
        contents: Folder,
        scope: str,
        retention_seconds: float | None,
        lease_seconds: float = LEASE_SECONDS,
        webhook: Webhook | None = None,
    ) -> None:
        """Its lease lasts `lease_seconds`, within the bounds that `Lease` sets."""
        self._database = database
        self._contents = contents
        self._scope = scope
        self._retention = retention_seconds
        self._lease = Lease(database, scope, lease_seconds)
        prompters = Prompters(database)
        self._single_jobs = SingleJobs(database, scope, prompters, self._lease)
        self._batches = OpenBatches(database, contents, scope, prompters, self._lease)
        self._webhook_sender = WebhookSender(database, webhook) if webhook else None
        self._next_tidy = 0.0

    @property
    def last_error(self) -> Exception | None:
        """Why the batch that was last worked on could not advance. It is tried again."""
        return self._batches.last_error

    def prepare_jobs(self) -> bool:
        """Tokenise and queue some of the jobs that were submitted singly."""
        with suppress(Stopped):
            return self._single_jobs.advance()
        return False

    def advance_batches(self) -> bool:
        """Validate, prepare or finalize a slice of the batch whose turn it is."""
        with suppress(Stopped):
            return self._batches.advance()
        return False

    def send_webhook(self) -> bool:
        """Try to announce the end of one batch. It may wait long for the receiver, so give it a thread of its own."""
        return self._webhook_sender is not None and self._webhook_sender.send_next()

    def renew(self) -> bool:
        """Keep this dispatcher's lease, and free what dead ones held. It must run every second."""
        with suppress(Stopped):
            self._lease.renew()
        return False

    def stop(self) -> None:
        """Start no more slices, and hand back all work without a crash. It waits only briefly for the database."""

        def give_up() -> bool:
            self._lease.give_up()
            return False

        self._batches.abandon_all()
        giving_up = threading.Thread(target=attempt, args=(give_up,), daemon=True)
        giving_up.start()
        giving_up.join(STOP_SECONDS)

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
