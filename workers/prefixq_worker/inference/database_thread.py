"""The half of a worker that talks to the database, so that the engine's thread never has to wait for it."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import TypeVar

from sqlalchemy.exc import IntegrityError, InterfaceError, InternalError, OperationalError

from prefixq.logs import event
from prefixq.store import claims, leases, shares
from prefixq.store.claims import Claim, ClaimedJob, QueueHead
from prefixq.store.database import Database, failure_reason
from prefixq.store.results import Result
from prefixq_worker.inference.answer_reuse import AnswerReuse, SortedClaim
from prefixq_worker.inference.appetite import CLAIM_JOBS, Appetite, appetite
from prefixq_worker.inference.lease import Lease
from prefixq_worker.inference.messages import (
    Command,
    Crashed,
    Failed,
    Finished,
    JobsQueued,
    LeaseExpired,
    NewLease,
    Poll,
    Polled,
    Reply,
    Stop,
)
from prefixq_worker.inference.metrics import ResultCounters

log = logging.getLogger(__name__)

SUSPECT_PATIENCE_SECONDS = 600
"""Suspects run when the engine is empty. If they have waited so long for that, the worker claims nothing else."""
RETRY_SECONDS = 1.0
IDLE_SECONDS = 3600.0
OUTAGE_ERRORS = (OperationalError, InterfaceError, InternalError, IntegrityError)

MessageT = TypeVar("MessageT")


class DatabaseThread:
    """Commits results, answers polls with claims, holds the lease, and waits out outages.

    The engine's thread calls only `send`, `replies` and `stop`, and any thread may call `hint_at_jobs`. Everything else
    runs in the database thread, as do the callbacks. It sleeps until a message comes, and never polls by itself.
    """

    def __init__(
        self,
        database: Database,
        model_pk: int,
        lease_seconds: float,
        counters: ResultCounters,
        reuse: AnswerReuse,
        on_batch_ended: Callable[[], None],
        least_waiting: int = 0,
        on_single_job_ended: Callable[[], None] = lambda: None,
    ) -> None:
        """`least_waiting` is for `appetite`."""
        self._least_waiting = least_waiting
        self._database = database
        self._model_pk = model_pk
        self._counters = counters
        self._reuse = reuse
        self._on_batch_ended = on_batch_ended
        self._on_single_job_ended = on_single_job_ended
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._replies: SimpleQueue[Reply] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="database", daemon=True)
        self.lease = Lease(database, model_pk, lease_seconds)

        # What has been received, and is not yet done.
        self._uncommitted: dict[int, list[tuple[ClaimedJob, Result]]] = defaultdict(list)
        """By the lease under which the jobs were claimed."""
        self._crashed_job_pks: frozenset[int] | None = None
        self._poll: Poll | None = None
        self._stopping = False
        self._retry_at: float | None = None
        self._suspects_since: float | None = None
        """Since when suspects have been queued."""
        self._spared_tenants: frozenset[str] = frozenset()
        """Those whose claims, since the last one that went to the engine whole, had jobs that need no engine."""

    def start(self) -> None:
        self._thread.start()
        self.lease.keep_renewing(on_expired=lambda: self.send(LeaseExpired()))

    def send(self, command: Command) -> None:
        """Returns at once, however the database fares."""
        self._commands.put(command)

    def replies(self, wait_seconds: float) -> Iterator[Reply]:
        """Yield the replies that have come. Waits at most so long for the first."""
        return _receive(self._replies, wait_seconds)

    def hint_at_jobs(self) -> None:
        """Put `JobsQueued` among the replies."""
        self._replies.put(JobsQueued())

    def stop(self) -> None:
        """Wait for one last attempt to commit all results and to end the lease. If that fails, the lease expires."""
        self.send(Stop())
        self._thread.join()

    def advance(self, wait_seconds: float) -> None:
        """Do one round of the thread's work. Waits at most so long for a message, and never raises."""
        for command in _receive(self._commands, wait_seconds):
            self._note(command)
        if not self._stopping and self._retry_at is not None and time.monotonic() < self._retry_at:
            return
        try:
            self._work()
        except OUTAGE_ERRORS as error:
            log.warning("the database failed (%s); trying again", failure_reason(error))
            self._retry_at = time.monotonic() + RETRY_SECONDS
        except Exception as error:
            if self._stopping:  # Nobody reads a reply any more.
                log.exception("the jobs could not be handed back; they are queued again when the lease expires")
            self._replies.put(Failed(error))
            self._retry_at = time.monotonic() + RETRY_SECONDS
        else:
            self._retry_at = None

    def _run(self) -> None:
        while not self._stopping:
            self.advance(IDLE_SECONDS if self._retry_at is None else self._retry_at - time.monotonic())

    def _note(self, command: Command) -> None:
        match command:
            case Finished():
                for job, result in command.results:
                    self._uncommitted[job.lease_pk].append((job, result))
            case Crashed():
                if command.lease_pk == self.lease.pk:  # Otherwise the lease had expired, and its jobs are gone.
                    self._crashed_job_pks = command.job_pks
            case LeaseExpired():
                pass  # It only wakes the thread.
            case Poll():
                self._poll = command
            case Stop():
                self._stopping = True

    def _work(self) -> None:
        """Do all that is due. If this raises, what is not done stays due, and is safe to repeat.

        Results go first: once their lease has ended they would be refused, and a poll would give their jobs back.
        """
        self._commit_all()
        if self._stopping:
            self.lease.end(self._crashed_job_pks)
            return

        if self.lease.expired:
            log.warning("the lease expired while this worker was paused or cut off; taking a new one")
        if self.lease.expired or self._crashed_job_pks is not None:
            self.lease.replace(self._crashed_job_pks)
            self._crashed_job_pks = None
        if self._poll is not None:
            self._reuse.tidy(self._database)
            self._replies.put(self._answer(self._poll))
            self._poll = None
            self._commit_all()  # The claim's stored answers.

    def _commit_all(self) -> None:
        for lease_pk in list(self._uncommitted):
            self._commit(lease_pk)

    def _commit(self, lease_pk: int) -> None:
        """Commit the results of one lease's jobs. The database refuses those that the lease no longer holds."""
        finished = self._uncommitted[lease_pk]
        with self._counters.committing():
            with self._database.write() as connection:
                committed = leases.commit(connection, lease_pk, {job.pk: result for job, result in finished})
                shares.charge(connection, self._model_pk, _used_tokens(finished))
                accepted_pks = set(committed.job_pks)
                self._reuse.store(connection, [(job, result) for job, result in finished if job.pk in accepted_pks])
            del self._uncommitted[lease_pk]
            for job, result in finished:
                accepted = job.pk in accepted_pks
                self._counters.count(result, committed=accepted)
                event("job ended" if accepted else "result refused", job=job.id, batch=job.batch_id, **result.summary())
        if committed.ended_a_batch:
            self._on_batch_ended()
        if any(job.batch_id is None for job, _ in finished):
            self._on_single_job_ended()

    def _answer(self, poll: Poll) -> Polled | NewLease:
        if poll.lease_pk != self.lease.pk:
            return NewLease(self.lease.pk)
        with self._database.read() as connection:
            held_pks = leases.held_jobs(connection, self.lease.pk)
            head = claims.queue_head(connection, self._model_pk)
            suspects_priority = claims.suspects_priority(connection, self._model_pk)
        engine_pks = {job.pk for job in poll.jobs}

        # These are a claim whose answer was lost in an outage.
        unwanted_pks = held_pks - engine_pks
        if unwanted_pks:
            with self._database.write() as connection:
                leases.give_back(connection, self.lease.pk, unwanted_pks)

        kept = [job for job in poll.jobs if job.pk in held_pks]
        self._suspects_since = None if suspects_priority is None else self._suspects_since or time.monotonic()
        suspects_are_next = claims.is_next(suspects_priority, head)
        claim = self._claim(poll, kept, head, suspects_are_next)
        self._note(Finished(tuple(claim.reused)))
        return Polled(
            poll=poll,
            lost_job_pks=frozenset(engine_pks - held_pks),
            claim=claim.to_run,
            spared_jobs=bool(claim.spared_tenants),
            found_queue_empty=head is None and suspects_priority is None,
            passed_over_suspects=suspects_are_next and not poll.proven,
            answered_at=time.monotonic(),
        )

    def _claim(
        self, poll: Poll, kept: list[ClaimedJob], head: QueueHead | None, suspects_are_next: bool
    ) -> SortedClaim:
        """Suspects run without other jobs, so that a crash narrows down which of them causes it."""
        takes_suspects = suspects_are_next and poll.proven and not poll.jobs
        if takes_suspects:
            wanted: Appetite | None = Appetite(CLAIM_JOBS, frozenset())
        elif head is None or any(job.suspect for job in kept) or (suspects_are_next and self._suspects_are_overdue()):
            wanted = None
        else:
            wanted = appetite(head, kept, poll.waiting, self._least_waiting)
        if wanted is None:
            return SortedClaim(Claim())

        # Jobs that need no engine use no tokens, so their tenant would always be next. It lets the others go first.
        if head is None or (wanted.supplied | self._spared_tenants).issuperset(head.tenants):
            self._spared_tenants = frozenset()
        passed_over = wanted.supplied | self._spared_tenants
        with self._database.write() as connection:
            whole = claims.claim(
                connection, self.lease.pk, self._model_pk, wanted.size, idle=takes_suspects, supplied=passed_over
            )
            claim = self._reuse.sort_out(connection, whole)
        self._spared_tenants = self._spared_tenants | claim.spared_tenants if claim.spared_tenants else frozenset()
        return claim

    def _suspects_are_overdue(self) -> bool:
        return self._suspects_since is not None and time.monotonic() - self._suspects_since >= SUSPECT_PATIENCE_SECONDS


def _used_tokens(finished: list[tuple[ClaimedJob, Result]]) -> Counter[str]:
    """Return the tokens that were computed for these jobs, by tenant."""
    used: Counter[str] = Counter()
    for job, result in finished:
        used[job.tenant] += result.prompt_tokens - result.cached_tokens + result.generated_tokens
    return used


def _receive(queue: SimpleQueue[MessageT], wait_seconds: float) -> Iterator[MessageT]:
    """Yield all of a queue's messages, for its only reader. Waits at most so long for the first."""
    if wait_seconds > 0:
        try:
            yield queue.get(timeout=wait_seconds)
        except Empty:
            return
    while not queue.empty():
        yield queue.get()
