"""The limits on what a tenant may upload and queue."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection

from prefixq.protocol.errors import RequestError
from prefixq.store import overview
from prefixq.store.database import advisory_lock

MAX_OPEN_BATCHES = 10_000
RECOUNT_SECONDS = 1.0
JOBS_COUNTED_PER_SECOND = 100_000


class _Backlog(NamedTuple):
    jobs: int = 0
    counted_at: float = float("-inf")


@dataclass(frozen=True)
class Limits:
    file_bytes: int
    queued_jobs: int
    """The most open jobs that one tenant may have."""
    needs_key: bool
    """Whether a key is needed even while none exists, so that revoking the last one opens nothing."""
    _backlogs: dict[str, _Backlog] = field(default_factory=dict)

    def admit(self, connection: Connection, tenant: str, jobs: int) -> None:
        """Adds so many jobs to the tenant's backlog, or raises a RequestError with 429 if that would pass the limit."""
        backlog = self._recent_backlog(connection, tenant, jobs)
        if backlog.jobs + jobs > self.queued_jobs:
            fix = "Split the file." if jobs > self.queued_jobs else "Try again when some have finished."
            message = (
                f"You have {backlog.jobs:,} jobs queued, "
                f"and {jobs:,} more would pass the limit of {self.queued_jobs:,}. {fix}"
            )
            raise RequestError(message, code="too_many_queued_jobs", status=429)
        self._backlogs[tenant] = _Backlog(backlog.jobs + jobs, backlog.counted_at)

    def admit_batch(self, connection: Connection, tenant: str, lines: int) -> None:
        """Does as `admit` does, and also raises a RequestError with 429 if the tenant has too many open batches."""
        advisory_lock(connection, f"batches of {tenant}")
        if overview.open_batches_of(connection, tenant) >= MAX_OPEN_BATCHES:
            message = (
                f"You have {MAX_OPEN_BATCHES:,} open batches, which is the limit. "
                "Try again when some have ended, and put more lines into each."
            )
            raise RequestError(message, code="too_many_open_batches", status=429)
        self.admit(connection, tenant, lines)

    def _recent_backlog(self, connection: Connection, tenant: str, new_jobs: int) -> _Backlog:
        """Counting a long queue takes a while, so a count is reused for at least as long as a new one would take."""
        backlog = self._backlogs.get(tenant, _Backlog())
        max_age = backlog.jobs / JOBS_COUNTED_PER_SECOND
        if backlog.jobs + new_jobs <= self.queued_jobs:  # Only a refusal needs the newest count.
            max_age = max(max_age, RECOUNT_SECONDS)
        if time.monotonic() - backlog.counted_at <= max_age:
            return backlog
        self._backlogs[tenant] = _Backlog(backlog.jobs, time.monotonic())  # So that others don't count meanwhile.
        counted = _Backlog(overview.backlog_of(connection, tenant), time.monotonic())
        self._backlogs[tenant] = counted
        return counted
