"""Keeps an engine supplied with claimed jobs, and takes from it those that the worker no longer holds."""

import logging
import time
from typing import NamedTuple

import numpy as np

from prefixq.protocol.errors import RequestError
from prefixq.protocol.lengths import LengthLimit
from prefixq.protocol.requests import Options
from prefixq.store import claims, leases
from prefixq.store.claims import ClaimedJob, Prompt
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.results import Result
from prefixq_engine.engine import Engine
from prefixq_engine.errors import PromptError
from prefixq_engine.request import Completion, Request
from prefixq_engine.tokens import Tokens
from prefixq_worker.inference.lease import Lease
from prefixq_worker.inference.requests import Requests, job_number

log = logging.getLogger(__name__)

CLAIM_JOBS = 256
CONTENDED_CLAIM_JOBS = 32
"""While several tenants wait, turns are short."""
LOW_WATER = 1 / 4
"""Claim again when less than this much of a claim waits in the engine, so that it never runs dry."""


class Held(NamedTuple):
    job: ClaimedJob
    requests: list[Request]
    submitted_at: float
    """By this process's monotonic clock."""
    completions: dict[int, Completion]
    """Those of its answers that have ended, by key."""

    @property
    def answered(self) -> bool:
        return len(self.completions) == len(self.requests) * self.requests[0].n


class Supply:
    def __init__(self, database: Database, engine: Engine, model: Record, lease_seconds: float) -> None:
        self._database, self._engine, self._model, self._lease_seconds = database, engine, model, lease_seconds
        limits = (LengthLimit.of_context(model.context_length), LengthLimit.of_cache(engine.capacity))
        self._requests = Requests(limits, model.default_max_tokens)
        self.lease = Lease(database, model.pk, lease_seconds)
        self.jobs: dict[int, Held] = {}
        self._crashed = False
        self.proven = False
        """Only a worker that is known to get jobs done takes suspects, so that a sick one fails no good job."""
        self.needs_proof = False

    def crashed(self) -> None:
        """The engine has lost all its jobs to an error, which one of them may have caused."""
        self.jobs.clear()
        self._crashed, self.proven = True, False

    def top_up(self) -> list[tuple[ClaimedJob, Result]]:
        """Call when all results are committed. Returns the jobs that were claimed and cannot run here."""
        if self.lease.lost or self._crashed:
            if self.lease.lost:
                log.warning("the lease expired while this worker was paused or cut off; taking a new one")
            self.lease.end(crashed=self._crashed)
            self.lease, self._crashed = Lease(self._database, self._model.pk, self._lease_seconds), False
        with self._database.read() as connection:
            held, front = leases.held_jobs(connection, self.lease.pk), claims.front(connection, self._model.pk)
        self.drop(self.jobs.keys() - held)
        tenants = {held.job.tenant for held in self.jobs.values() if front and held.job.priority == front.priority}
        size = CONTENDED_CLAIM_JOBS if front and len({*tenants, *front.tenants}) > 1 else CLAIM_JOBS
        waiting = list(map(job_number, self._engine.waiting_at(front.priority))) if front else []
        in_line = list(dict.fromkeys(waiting))
        if size == CONTENDED_CLAIM_JOBS and len(in_line) > 3 * size:  # They were claimed before the others came.
            self.drop(set(in_line[size:]) - self._started())
        # This also frees the jobs of a claim whose answer was lost with the connection.
        if unwanted := held - self.jobs.keys():
            with self._database.write() as connection:
                leases.give_back(connection, self.lease.pk, unwanted)
        if front is None or len(waiting) >= size * LOW_WATER or any(held.job.suspect for held in self.jobs.values()):
            return []
        return self._claim(size)

    def drop(self, pks: set[int]) -> None:
        for held in map(self.jobs.pop, pks):
            self._engine.cancel(key for request in held.requests for key in request.keys)
            for request in held.requests:
                for done in filter(None, map(held.completions.get, request.keys)):
                    self._engine.discard(request, done)

    def _started(self) -> set[int]:
        """A job with several answers may have some waiting while others are far along."""
        return {*map(job_number, self._engine.started), *(pk for pk, held in self.jobs.items() if held.completions)}

    def _claim(self, size: int) -> list[tuple[ClaimedJob, Result]]:
        with self._database.write() as connection:
            claim = claims.claim(connection, self.lease.pk, self._model.pk, size, idle=self.proven and not self.jobs)
        self.needs_proof = claim.passed_over_suspects and not self.proven and not self.jobs
        requests: list[Request] = []
        refused = []
        for job in claim.jobs:
            try:
                tokens = np.frombuffer(job.tokens, "<i4")
                own = self._requests.of_job(job.pk, job.url, Options(**job.options), tokens, job.tenant, job.priority)
                self._engine.check(own[0])
                self.jobs[job.pk] = Held(job, own, time.monotonic() - job.age, {})
                requests += own
            except PromptError as error:
                refused.append((job, Result.failed(RequestError(str(error), code=error.code))))
            except RequestError as error:
                refused.append((job, Result.failed(error)))
        queued = map(_first_prompt, claim.relatives)
        self._engine.submit(requests, queued)
        return refused


def _first_prompt(prompt: Prompt) -> tuple[str, Tokens]:
    options = Options(**prompt.options)
    return options.salt(prompt.tenant) or "", np.frombuffer(prompt.tokens, "<i4")[options.prompt_spans()[0]]
