"""Keeps jobs from the engine whose answers are stored or under way, and stores those that it computes."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from prefixq.protocol.endpoints.answers import ReusingJob
from prefixq.store import answers, duplicates, leases
from prefixq.store.answers import AnswerLimits
from prefixq.store.claims import Claim, ClaimedJob
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.results import Result
from prefixq_worker.inference.answer_keys import AnswerKeys

TIDY_SECONDS = 1.0
REUSED_BYTES = 16 << 20
"""Once a claim's stored answers take so much, its further jobs that have one go back to the queue."""


@dataclass(frozen=True)
class SortedClaim:
    to_run: Claim
    reused: Sequence[tuple[ClaimedJob, Result]] = ()
    """The caller commits these results."""
    spared_tenants: frozenset[str] = frozenset()
    """Those that had a job in the claim that the engine is spared."""


class AnswerReuse:
    """Belongs to the database thread. For jobs that may not reuse answers, it makes no query."""

    def __init__(self, model: Record, keys: AnswerKeys | None, limits: AnswerLimits) -> None:
        """Without `keys` it reuses and stores nothing, and only tidies."""
        self._model = model
        self._keys = keys
        self._limits = limits
        self._next_tidy = 0.0

    def sort_out(self, connection: Connection, claim: Claim) -> SortedClaim:
        """Answer jobs from the store, and hold those that an identical one will answer. Use the claim's transaction."""
        keys = self._keys.of(claim.jobs) if self._keys else {}
        if not keys:
            return SortedClaim(claim)
        # In this order, a first job that ends meanwhile is either still found, or its answer is.
        first_jobs = duplicates.lock_first_jobs(connection, self._model.pk, {each.exact for each in keys.values()})
        wanted = {key for each in keys.values() for key in (each.any_length, each.exact)}
        found = answers.find(connection, wanted, self._limits)

        hits = {job: answer for job, each in keys.items() if (answer := each.choose(found))}
        misses = {job: each.exact for job, each in keys.items() if job not in hits}
        held_pks = duplicates.hold(connection, misses, first_jobs) if misses else set()
        spared = {job for job in keys if job in hits or job.pk in held_pks}
        return SortedClaim(
            to_run=replace(claim, jobs=tuple(job for job in claim.jobs if job not in spared)),
            reused=self._reuse(connection, hits) if hits else (),
            spared_tenants=frozenset(job.tenant for job in spared),
        )

    def store(self, connection: Connection, ended: Sequence[tuple[ClaimedJob, Result]]) -> None:
        """Store the answers of jobs that this transaction has ended, and queue their duplicates. Call it last."""
        asking = {job: result for job, result in ended if job.options.reuses_answers}
        if not asking:
            return
        keys = self._keys.of(job for job, result in asking.items() if self._may_store(result)) if self._keys else {}
        more_is_due = False
        if keys:
            new = [each.new_answer(job.tenant, asking[job]) for job, each in keys.items()]
            answers.add(connection, new, self._limits)
            more_is_due = answers.trim(connection, self._limits)
        more_is_due |= duplicates.release(connection, [job.pk for job in asking])
        if more_is_due:
            self._next_tidy = 0.0

    def tidy(self, database: Database) -> None:
        """If it is time, remove some answers beyond the limits, and queue some duplicates whose first job has ended.

        That may have been cancelled, or have had more duplicates than one transaction queues.
        """
        if time.monotonic() < self._next_tidy:
            return
        with database.read() as connection:
            needs_trim = answers.exceeds(connection, self._limits)
            needs_release = duplicates.any_ended(connection)
        more_is_due = False
        if needs_trim:
            with database.write() as connection:
                more_is_due |= answers.trim(connection, self._limits)
        if needs_release:
            with database.write() as connection:
                more_is_due |= duplicates.release(connection)
        self._next_tidy = 0.0 if more_is_due else time.monotonic() + TIDY_SECONDS

    def _may_store(self, result: Result) -> bool:
        """An answer that went on from a checkpoint of other numerics names those as inexact."""
        if result.status != "completed" or result.reused_answers or not result.response or not self._keys:
            return False
        return result.response.get("numerics") == self._keys.numerics

    def _reuse(self, connection: Connection, hits: Mapping[ClaimedJob, Record]) -> list[tuple[ClaimedJob, Result]]:
        """Return the results of as many of these jobs as `REUSED_BYTES` allows, and queue the others again."""
        fitting = {}
        room = REUSED_BYTES
        for job, answer in hits.items():
            fitting[job] = answer.key
            room -= answer.bytes
            if room <= 0:
                break
        stored = answers.read(connection, set(fitting.values()))
        results = {job: self._result(job, stored[key]) for job, key in fitting.items() if key in stored}
        if left := [job for job in hits if job not in results]:
            leases.give_back(connection, left[0].lease_pk, [job.pk for job in left])
        return list(results.items())

    def _result(self, job: ClaimedJob, stored: Result) -> Result:
        assert stored.response is not None
        reusing = ReusingJob(id=job.id, model_name=self._model.name, options=job.options)
        return replace(stored, response=job.endpoint.reused_response(stored.response, reusing))
