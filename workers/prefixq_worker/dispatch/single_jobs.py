"""Tokenises and queues the jobs that were submitted singly, in turns."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from prefixq.store import backlog, dispatchers, jobs
from prefixq.store.columns import Record
from prefixq.store.database import Database, StoreError
from prefixq.store.jobs import Prepared
from prefixq.store.results import Result
from prefixq_worker.dispatch.fairness import Shares, wait_for_any
from prefixq_worker.dispatch.lease import Lease
from prefixq_worker.dispatch.prompter import Prompter, Prompters, stored_bytes
from prefixq_worker.dispatch.task import Task

log = logging.getLogger(__name__)

GROUP_JOBS = 32
GROUP_BYTES = 256 << 10
"""The bodies that a slice reads at once have at most this size, unless it is a single one."""
ANY_SIZE = 2**31 - 1
PATIENCE_SECONDS = 0.1
"""A slice that takes longer goes on in the background, and another starts beside it."""


@dataclass(frozen=True)
class Group:
    """One tenant's jobs that are prepared in one slice."""

    priority: int
    tenant: str
    jobs: Sequence[Record]

    @property
    def size(self) -> int:
        return sum(job.size for job in self.jobs)


class SingleJobs:
    """Prepares a group at a time. While a large job is tokenised, only much smaller ones start beside it."""

    def __init__(self, database: Database, scope: str, prompters: Prompters, lease: Lease) -> None:
        self._database = database
        self._scope = scope
        self._prompters = prompters
        self._lease = lease
        self._shares = Shares()
        self._groups: dict[Task, Group] = {}

    def advance(self) -> bool:
        """Give the next group its slice. Returns whether more may be due."""
        lease_pk = self._lease.key()
        any_was_open = bool(self._groups)
        self._groups = {task: group for task, group in self._groups.items() if task.is_running}
        with self._database.read() as connection:
            group = self._next_group(connection, lease_pk)
        if group is None:
            any_is_stalled = any(task.is_stalled for task in self._groups)
            return wait_for_any(self._groups) or (any_was_open and not any_is_stalled)
        with self._database.write() as connection:
            if not self._lease.lock(connection, lease_pk):
                return True
            held_pks = dispatchers.hold_jobs(connection, lease_pk, [job.pk for job in group.jobs])
        if not held_pks:  # Another dispatcher was faster.
            return True

        task = Task(group.priority, group.tenant, partial(self._work, lease_pk, group, held_pks), self._shares.charge)
        self._groups[task] = group
        self._shares.begin(group.tenant)
        first = group.jobs[0]
        self._lease.start_slice(task, first.id if _is_suspect(first) else None)
        if group.size <= GROUP_BYTES:
            task.wait(PATIENCE_SECONDS)
        return not task.has_failed

    def _next_group(self, connection: Connection, lease_pk: int) -> Group | None:
        under_way = [job.pk for group in self._groups.values() for job in group.jobs]
        # Each large job is at most a quarter of the one before, so together they are little more than the first.
        quarters = [group.size // 4 for group in self._groups.values() if group.size > GROUP_BYTES]
        most_bytes = max(GROUP_BYTES, min(quarters, default=ANY_SIZE))
        for priority, tenant in self._shares.in_turn(backlog.JOBS.by_priority(connection, self._scope), self._groups):
            oldest = backlog.next_jobs(
                connection,
                self._scope,
                priority,
                tenant,
                dispatcher_pk=lease_pk,
                excluded=under_way,
                most_bytes=most_bytes,
                limit=GROUP_JOBS,
            )
            if oldest:
                return Group(priority, tenant, _first_that_fit(oldest))
        return None

    def _work(self, lease_pk: int, group: Group, job_pks: list[int], task: Task) -> None:
        """Prepare as many of the jobs as fit the slice, and let go of the others."""
        try:
            prepared = self._prepare(group, job_pks, task)
        except (SQLAlchemyError, StoreError):
            raise
        except Exception:
            log.exception("jobs could not be prepared, which counts as a crash")
            with self._database.write() as connection:
                dispatchers.blame_jobs(connection, lease_pk, job_pks)
            return
        left = [pk for pk in job_pks if pk not in prepared]
        with self._database.write() as connection:
            jobs.enqueue(connection, prepared)
            if left:
                dispatchers.release_jobs(connection, lease_pk, left)

    def _prepare(self, group: Group, job_pks: list[int], task: Task) -> dict[int, Prepared | Result]:
        with self._database.read() as connection:
            requests = jobs.requests(connection, job_pks)
        task.spend(group.size)
        of_model: dict[int, Prompter] = {}
        prepared = {}
        for job in requests:
            if job.model_pk not in of_model:
                of_model[job.model_pk] = self._prompters[job.model_pk]
            prompter = of_model[job.model_pk]
            prepared[job.pk] = prompter.prepare(group.tenant, job.url, job.body, job.created_at, in_batch=False)
            task.spend(stored_bytes(prepared[job.pk]))
            if task.is_spent:
                break
        return prepared


def _is_suspect(job: Record) -> bool:
    return bool(job.crashes >= dispatchers.SUSPECT_CRASHES)


def _first_that_fit(oldest: Sequence[Record]) -> list[Record]:
    """Return the first job, and the following ones up to `GROUP_BYTES`. A suspect is a group of its own."""
    first, *following = oldest
    fitting = [first]
    room = GROUP_BYTES - first.size
    for job in following:
        room -= job.size
        if room < 0 or _is_suspect(first) or _is_suspect(job):
            break
        fitting.append(job)
    return fitting
