"""All that passes between a worker's two threads. A message is never changed once it is sent.

The engine's thread sends `Finished`, `Crashed`, `Poll` and `Stop`, and the database thread receives them in that
thread's order. It answers each `Poll` with one `Polled` or `NewLease`, and only then gets the next `Poll`.
"""

from dataclasses import dataclass

from prefixq.store.claims import Claim, ClaimedJob
from prefixq.store.results import Result


@dataclass(frozen=True)
class Finished:
    """These jobs have left the engine with their results."""

    results: tuple[tuple[ClaimedJob, Result], ...]


@dataclass(frozen=True)
class Crashed:
    """The engine has lost these jobs to an error, which one of them may have caused. The lease is to end."""

    lease_pk: int
    job_pks: frozenset[int]


@dataclass(frozen=True)
class Poll:
    """Says what the engine has, and asks what to drop and what to add.

    Any other job that the lease holds has either been sent as `Finished`, or is to be given back to the queue.
    """

    lease_pk: int | None
    """The lease that the engine's thread knows of. None at the start, and after a crash."""
    jobs: tuple[ClaimedJob, ...]
    waiting: tuple[ClaimedJob, ...]
    """For each answer that waits for its turn in the engine: its job."""
    proven: bool
    """Whether the engine has completed a job or a rehearsal since its start or its last crash."""


@dataclass(frozen=True)
class LeaseExpired:
    """From the thread that renews the lease: take a new one, even if the engine's thread sends nothing."""


@dataclass(frozen=True)
class Stop:
    """Commit what can be committed, give all other jobs back, and end the thread."""


@dataclass(frozen=True)
class Polled:
    """The answer to a `Poll` that named the current lease."""

    poll: Poll
    lost_job_pks: frozenset[int]
    """Those of the poll's jobs that the lease no longer holds, because they were cancelled, for example."""
    claim: Claim
    spared_jobs: bool
    """Whether jobs were claimed that need no engine. Even if the claim is empty, more may then be queued."""
    found_queue_empty: bool
    passed_over_suspects: bool
    """Whether suspects are next in the queue, and the engine is not known to work."""
    answered_at: float
    """By `time.monotonic`."""


@dataclass(frozen=True)
class NewLease:
    """The answer to a `Poll` that named any other lease. The jobs of earlier leases are no longer this worker's."""

    lease_pk: int


@dataclass(frozen=True)
class Failed:
    """The database thread has met an error that is no outage. The engine's thread raises it."""

    error: Exception


@dataclass(frozen=True)
class JobsQueued:
    """A hint to the engine's thread, from any other. It answers no `Poll`."""


Command = Finished | Crashed | Poll | LeaseExpired | Stop
Reply = Polled | NewLease | Failed | JobsQueued
