"""The limits that an operator sets."""

import time
from dataclasses import dataclass, field

from sqlalchemy import Connection

from prefixq.protocol.errors import RequestError
from prefixq.store import overview

RECOUNT_SECONDS = 1.0
COUNTED_A_SECOND = 100_000


@dataclass(frozen=True)
class Limits:
    file_bytes: int
    queued_jobs: int
    """For each tenant."""
    needs_key: bool
    """Even while none exists, so that revoking the last one opens nothing."""
    _backlogs: dict[str, tuple[int, float]] = field(default_factory=dict)

    def admit(self, connection: Connection, tenant: str, jobs: int) -> None:
        """Counting a long queue takes a while, so a recent count will do."""
        backlog, counted_at = self._backlogs.get(tenant, (0, float("-inf")))
        age, slow = time.monotonic() - counted_at, backlog / COUNTED_A_SECOND
        if age > (slow if backlog + jobs > self.queued_jobs else max(slow, RECOUNT_SECONDS)):
            self._backlogs[tenant] = (backlog, time.monotonic())  # So that other requests don't count meanwhile.
            backlog, counted_at = overview.backlog_of(connection, tenant), time.monotonic()
            self._backlogs[tenant] = (backlog, counted_at)
        if backlog + jobs > self.queued_jobs:
            fix = "Split the file." if jobs > self.queued_jobs else "Try again when some have finished."
            message = (
                f"You have {backlog:,} jobs queued, and {jobs:,} more would pass the limit of {self.queued_jobs:,}."
            )
            raise RequestError(f"{message} {fix}", code="too_many_queued_jobs", status=429)
        self._backlogs[tenant] = (backlog + jobs, counted_at)
