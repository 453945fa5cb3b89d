"""The drain task: claim jobs, step the engine, and commit each result as it finishes."""

import logging
import threading
import time
from collections.abc import Callable

import numpy as np

from prefixq.protocol.errors import RequestError
from prefixq.protocol.requests import CHAT, Options
from prefixq.store import claims, leases, models
from prefixq.store.claims import ClaimedJob
from prefixq.store.database import Database
from prefixq.store.results import Result
from prefixq_engine.engine import Engine
from prefixq_engine.request import Completion, Failure, Request, Sampling
from prefixq_worker.lease import Lease
from prefixq_worker.lengths import COMPLETION_MAX_TOKENS, LengthLimit
from prefixq_worker.metrics import WorkerMetrics
from prefixq_worker.responses import completed

log = logging.getLogger(__name__)

CLAIM_JOBS = 256
LOW_WATER = 64
"""Claim again when fewer jobs than this wait in the engine, so that it never runs dry."""
POLL_SECONDS = 0.05
LOGGED_MISS = 16
"""Smaller misses are the price of not taking a snapshot at every chance match."""


class Drain:
    def __init__(
        self,
        database: Database,
        engine: Engine,
        model_pk: int,
        lease_seconds: float,
        on_batch_ended: Callable[[], None],
    ) -> None:
        self._database = database
        self._engine = engine
        self._lease_seconds = lease_seconds
        self._on_batch_ended = on_batch_ended
        with database.read() as connection:
            self.model = models.get(connection, model_pk)
        self.metrics = WorkerMetrics(self.model.name, engine)
        self._limits = (LengthLimit.of_context(self.model.context_length), LengthLimit.of_cache(engine.capacity))
        self._lease = Lease(database, model_pk, lease_seconds)
        self._jobs: dict[int, tuple[ClaimedJob, Request]] = {}
        self._discarded = 0

    def run(self, stop: threading.Event) -> None:
        """Until `stop`. An exception leaves the lease as it is, so that the jobs in flight are known as suspects."""
        next_poll = 0.0
        while not stop.is_set():
            if not self._jobs or time.monotonic() >= next_poll:
                self._poll()
                next_poll = time.monotonic() + POLL_SECONDS
            if self._jobs:
                self._commit({outcome.key: self._result(outcome) for outcome in self._engine.step()})
            else:
                stop.wait(POLL_SECONDS)
            self.metrics.discarded.inc(self._engine.discarded_tokens - self._discarded)
            self._discarded = self._engine.discarded_tokens
        self._lease.hand_back()

    def _poll(self) -> None:
        if self._lease.lost:
            log.warning("the lease expired while this worker was paused; taking a new one")
            self._lease.hand_back()
            self._lease = Lease(self._database, self.model.pk, self._lease_seconds)
        with self._database.read() as connection:
            gone = self._jobs.keys() - leases.held_jobs(connection, self._lease.pk) if self._jobs else set()
            top_priority = claims.top_priority(connection, self.model.pk)
        self._engine.cancel(gone)
        for pk in gone:
            del self._jobs[pk]
        if top_priority is None or any(job.suspect for job, _ in self._jobs.values()):
            return
        if self._engine.waiting_at(top_priority) < LOW_WATER:
            self._claim()

    def _claim(self) -> None:
        with self._database.write() as connection:
            claimed = claims.claim(connection, self._lease.pk, self.model.pk, CLAIM_JOBS, idle=not self._jobs)
        requests, refused = [], {}
        for job in claimed.jobs:
            try:
                requests.append(self._request(job))
                self._jobs[job.pk] = (job, requests[-1])
            except RequestError as error:
                refused[job.pk] = Result.failed(error)
        queued = [
            (_salt(Options(**options)) or "", np.frombuffer(tokens, "<i4")) for options, tokens in claimed.relatives
        ]
        self._engine.submit(requests, queued)
        self._commit(refused)

    def _request(self, job: ClaimedJob) -> Request:
        options, prompt = Options(**job.options), np.frombuffer(job.tokens, "<i4")
        room = min(limit.room(len(prompt), options.max_tokens) for limit in self._limits)
        default = self.model.default_max_tokens if job.url == CHAT else COMPLETION_MAX_TOKENS
        return Request(
            key=job.pk,
            prompt=prompt,
            max_tokens=options.max_tokens or min(default, room),
            sampling=Sampling(options.temperature, options.top_k, options.top_p, options.min_p, options.seed),
            stop=tuple(options.stop),
            ignore_eos=options.ignore_eos,
            logprobs=options.top_logprobs,
            priority=job.priority,
            salt=_salt(options),
        )

    def _result(self, outcome: Completion | Failure) -> Result:
        job, request = self._jobs.pop(outcome.key)
        if isinstance(outcome, Failure):
            return Result.failed(RequestError(outcome.message, code="model_error", status=500))
        self.metrics.count_misses(outcome.missed)
        if sum(outcome.missed.values()) >= LOGGED_MISS:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in outcome.missed.items())
            log.info("%s computed tokens again: %s", job.id, reasons)
        return completed(self.model, self._engine.tokenizer, job, request, outcome)

    def _commit(self, outcomes: dict[int, Result]) -> None:
        if not outcomes:
            return
        with self.metrics.lock:
            with self._database.write() as connection:
                committed = leases.commit(connection, self._lease.pk, outcomes)
            for pk, result in outcomes.items():
                self.metrics.count(result, committed=pk in committed.job_pks)
        if committed.ended_a_batch:
            self._on_batch_ended()


def _salt(options: Options) -> str | None:
    return None if options.salt is None else f":{options.salt}"
