"""Turns the unread lines of a validated batch into jobs."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from prefixq.protocol.batch_file import Line, read_lines
from prefixq.store import batches, jobs
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq.store.jobs import Prepared
from prefixq.store.results import Result
from prefixq_worker.dispatch.input_file import ChecksummedFile, InputDamaged
from prefixq_worker.dispatch.prompter import stored_bytes
from prefixq_worker.dispatch.task import Task

SLICE_LINES = 500
HOLD_SECONDS = 10.0
"""A batch's jobs wait this long at most for its other lines, whose forks the worker would not know otherwise."""


class _Overtaken(Exception):
    """Somebody else has stored or given up the lines of this slice."""


class UnreadLines:
    """Goes through a batch's file once, from its first unread line, and stores each slice's jobs in one commit."""

    def __init__(self, database: Database, contents: Folder, batch: Record, task: Task) -> None:
        self._database = database
        self._contents = contents
        self._batch = batch
        self._task = task
        self._pending: list[tuple[Line, Prepared | Result]] = []
        self._is_released = False

    def store(self, job_of: Callable[[Line], Prepared | Result]) -> None:
        """Store what `job_of` makes of each line. Ends early if somebody else has got to the same lines.

        Raises InputDamaged if the file is not the one that was validated, and what the folder raises.
        """
        batch = self._batch
        with self._database.read() as connection:
            checksums = batches.input_checksums(connection, batch.pk)
        with self._task.reading():
            file = self._contents.open(batch.input_file_id)
        with suppress(_Overtaken), file:
            checked = io.BufferedReader(ChecksummedFile(file, checksums, self._task.reading))
            for line in read_lines(checked, batch.endpoint, self._after_line, skip=batch.prepared):
                if not isinstance(line, Line):
                    break
                job = job_of(line)
                self._task.spend(stored_bytes(job))
                self._pending.append((replace(line, body=None), job))
                del line, job  # Or they would stay in memory while the task is paused.
                if self._batch.prepared + len(self._pending) == batch.total:
                    self._commit()
                    return
            raise InputDamaged

    def _after_line(self, size: int) -> None:
        self._task.spend(size)
        if self._task.is_spent or len(self._pending) == SLICE_LINES:
            self._commit()
            self._task.pause()

    def _commit(self) -> None:
        if not self._pending:
            return
        with self._database.write() as connection:
            if not batches.count_prepared(connection, self._batch.pk, self._batch.prepared, len(self._pending)):
                raise _Overtaken
            batch = batches.by_key(connection, self._batch.pk)
            hold_is_over = batch.prepared == batch.total or batch.now > batch.in_progress_at + HOLD_SECONDS
            may_run = hold_is_over and batch.status == "in_progress" and batch.ending is None
            if may_run and not self._is_released:
                jobs.release(connection, batch.pk)
                self._is_released = True
            jobs.add_lines(connection, batch, self._pending, held=not may_run)
        self._batch = batch
        self._pending = []
