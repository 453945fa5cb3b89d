"""Gives the batches that wait for a dispatcher their turns."""

import logging
import time
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection

from prefixq.store import backlog, batches, dispatchers
from prefixq.store.columns import Record
from prefixq.store.database import Database, failure_reason
from prefixq.store.folder import Folder
from prefixq_worker.dispatch import fairness
from prefixq_worker.dispatch.end import UNREADABLE, end_batch
from prefixq_worker.dispatch.lease import Lease
from prefixq_worker.dispatch.prepare import start_batch
from prefixq_worker.dispatch.prompter import Prompters
from prefixq_worker.dispatch.task import Task

log = logging.getLogger(__name__)

MOST_OPEN_FOR_TENANT = 4
"""So many of a tenant's batches are being started at once, and so many ended. The others wait, oldest first."""
RETRY_SECONDS = 1.0
FINALIZING_SECONDS = 86400
"""A batch whose result files cannot be written for so long ends without them."""
STARTING_SECONDS = 600
"""A new dispatcher gives up no result files for so long: that day may have passed while nobody tried."""


@dataclass(frozen=True)
class OpenTask:
    """A batch's task that has begun, with the batch as it was then."""

    task: Task
    batch: Record
    is_ending: bool


class OpenBatches:
    """Holds a batch from the first slice of a task to its last, so that no other dispatcher reads the same file."""

    def __init__(self, database: Database, contents: Folder, scope: str, prompters: Prompters, lease: Lease) -> None:
        self._database = database
        self._contents = contents
        self._scope = scope
        self._prompters = prompters
        self._lease = lease
        self._shares = fairness.Shares()
        self._started_at = time.monotonic()
        self._open: dict[int, OpenTask] = {}
        """By batch."""
        self.last_error: Exception | None = None
        """Why the task that ended last could not advance its batch. It is tried again."""

    def advance(self) -> bool:
        """Run one slice of the batch whose turn it is. Returns whether more may be due."""
        lease_pk = self._lease.key()
        with self._database.read() as connection:
            overdue = batches.overdue(connection, self._scope)
        if overdue:
            with self._database.write() as connection:
                batches.mark_expired(connection, overdue)
        self._give_up_stalled_files()

        running = [opened.task for opened in self._open.values() if opened.task.is_running]
        with self._database.read() as connection:
            held = backlog.held_batches(connection, lease_pk)
            self._drop_outdated(held)
            due = self._next_in_turn(connection, held)
        if due is None:
            return fairness.wait_for_any(running) or any(not task.is_running for task in running)
        opened = self._open.get(due.pk) or self._open_task(lease_pk, due)
        if opened is None:
            return True

        self._shares.begin(due.tenant)
        is_suspect = due.crashes >= dispatchers.SUSPECT_CRASHES
        self._lease.start_slice(opened.task, opened.batch.id if is_suspect else None)
        opened.task.wait(fairness.PATIENCE_SECONDS)
        return not opened.task.has_failed

    def abandon_all(self) -> None:
        """End the threads of all tasks, so that their files are closed. Any thread may call it."""
        for opened in list(self._open.values()):
            opened.task.abandon()

    def _give_up_stalled_files(self) -> None:
        """Let a cancelled or expired batch end without its unread lines, if its file does not answer.

        Result files whose writing hangs get the same day as those whose writing fails.
        """
        for opened in self._open.values():
            if not (opened.is_ending and opened.task.is_stalled):
                continue
            with self._database.write() as connection:
                batch = batches.by_key(connection, opened.batch.pk)
                self._limit_finalizing(connection, batch.pk)
                if opened.task.is_stalled_reading and batch.prepared < batch.total:
                    batches.give_up_unread(connection, batch.pk, UNREADABLE.code, UNREADABLE.message)
                    opened.task.abandon()

    def _drop_outdated(self, held: list[Record]) -> None:
        """Forget the tasks that are done, and abandon those whose batch is no longer held, or is now to end."""
        is_ending = {batch.pk: bool(batch.is_ending) for batch in held}
        for pk, opened in list(self._open.items()):
            if opened.task.is_done or opened.task.is_abandoned or is_ending.get(pk) != opened.is_ending:
                opened.task.abandon()
                del self._open[pk]

    def _next_in_turn(self, connection: Connection, held: list[Record]) -> Record | None:
        tasks = [opened.task for opened in self._open.values()]
        for priority, tenant in self._shares.in_turn(backlog.BATCHES.by_priority(connection, self._scope), tasks):
            own = [batch for batch in held if batch.tenant == tenant and batch.priority == priority]
            for ending in (True, False):
                in_stage = [batch for batch in own if bool(batch.is_ending) == ending]
                due = self._next_of_tenant(connection, priority, tenant, in_stage, ending=ending)
                if due is not None:
                    return due
        return None

    def _next_of_tenant(
        self, connection: Connection, priority: int, tenant: str, held: list[Record], *, ending: bool
    ) -> Record | None:
        """Return a further batch if there is room for one, and else the held one that has had the fewest slices."""
        tasks = {batch.pk: self._open[batch.pk].task for batch in held if batch.pk in self._open}
        if sum(not task.is_stalled for task in tasks.values()) < MOST_OPEN_FOR_TENANT:
            without_task = [batch for batch in held if batch.pk not in tasks]
            if without_task:
                return without_task[0]
            further = backlog.next_batch(connection, self._scope, priority, tenant, ending=ending)
            if further is not None and further.pk not in self._open:
                return further
        paused = [batch for batch in held if batch.pk in tasks and tasks[batch.pk].is_paused]
        return min(paused, key=lambda batch: (tasks[batch.pk].slices, batch.pk), default=None)

    def _open_task(self, lease_pk: int, due: Record) -> OpenTask | None:
        """Hold the batch and make its task. Returns None if it is no longer to be had."""
        with self._database.write() as connection:
            if not self._lease.lock(connection, lease_pk) or not dispatchers.hold_batch(connection, lease_pk, due.pk):
                return None
            batch = batches.by_key(connection, due.pk)
        is_ending = bool(due.is_ending)
        task = Task(due.priority, due.tenant, partial(self._work, lease_pk, batch, is_ending), self._shares.charge)
        self._open[due.pk] = OpenTask(task, batch, is_ending)
        return self._open[due.pk]

    def _work(self, lease_pk: int, batch: Record, is_ending: bool, task: Task) -> None:
        """Start or end the batch, and let go of it. An error is logged, and holds up no other batch."""
        failure = None
        try:
            if is_ending:
                end_batch(self._database, self._contents, batch, task)
            else:
                start_batch(self._database, self._contents, self._prompters, batch, task)
        except Exception as error:
            message = "%s cannot advance, and will be tried again: %s"
            log.error(message, batch.id, failure_reason(error), extra={"fields": {"batch": batch.id}})
            failure = error.with_traceback(None)  # Its frames would keep all that the task held in memory.
        if task.is_abandoned:
            return
        self.last_error = None if isinstance(failure, MemoryError) else failure
        with self._database.write() as connection:
            if failure is None:
                dispatchers.release_batch(connection, lease_pk, batch.pk)
            elif isinstance(failure, MemoryError):
                dispatchers.blame_batch(connection, lease_pk, batch.pk)
            else:
                dispatchers.put_off_batch(connection, lease_pk, batch.pk, RETRY_SECONDS)
                self._limit_finalizing(connection, batch.pk)

    def _limit_finalizing(self, connection: Connection, pk: int) -> None:
        batch = batches.by_key(connection, pk)
        since = batch.finalizing_at or batch.cancelling_at
        is_overdue = since is not None and batch.now > since + FINALIZING_SECONDS
        has_had_time = time.monotonic() >= self._started_at + STARTING_SECONDS
        if is_overdue and has_had_time and batch.completed + batch.failed == batch.total:
            cause = "The result files could not be written for a day. The dispatcher's log has the cause."
            batches.close_without_files(connection, pk, "output_not_written", cause)
