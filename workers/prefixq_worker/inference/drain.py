"""The drain task: claim jobs, step the engine, and commit each result as it finishes."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from sqlalchemy.exc import DBAPIError, IntegrityError, InterfaceError, InternalError, OperationalError

from prefixq.logs import event
from prefixq.protocol.errors import RequestError
from prefixq.store import leases, models
from prefixq.store.claims import ClaimedJob
from prefixq.store.database import Database
from prefixq.store.results import Result
from prefixq_engine.engine import Engine
from prefixq_engine.errors import ModelError
from prefixq_engine.request import Completion, Failure
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_worker.inference.checkpoint_store import CheckpointStore
from prefixq_worker.inference.metrics import WorkerMetrics
from prefixq_worker.inference.requests import job_number
from prefixq_worker.inference.responses import answered
from prefixq_worker.inference.settings import WorkerSettings
from prefixq_worker.inference.supply import Supply
from prefixq_worker.inference.watchdog import Watchdog

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
RETRY_SECONDS = 1.0
LOGGED_MISS = 16
"""Smaller misses are the price of not taking a snapshot at every chance match."""


class BrokenDevice(Exception):
    """The model no longer gives the answer that it gave at the start. No job is to blame."""


def start_engine(file: GGUFFile, settings: WorkerSettings) -> Engine:
    """An engine that cannot answer must not claim jobs, and fail them."""
    engine = Engine(file, settings.engine)
    if not engine.healthy():
        raise ModelError(f"{file.paths[0]} gives no numbers here, or not the same twice; check the file and the device")
    log.info("the model runs on %s (numerics %s)", engine.backend.name, engine.backend.numerics.name())
    return engine


class Drain:
    def __init__(
        self,
        database: Database,
        engine: Engine,
        model_pk: int,
        settings: WorkerSettings,
        on_batch_ended: Callable[[], None],
    ) -> None:
        self._database, self._engine, self._on_batch_ended = database, engine, on_batch_ended
        with database.read() as connection:
            self._model = models.get(connection, model_pk)
        if settings.checkpoints and settings.engine.reuse:
            store = CheckpointStore(database, settings.checkpoints, self._model.name)
            least_tokens, inexact = settings.checkpoints.least_tokens, settings.checkpoints.inexact
            engine.use_store(store, self._model.fingerprint, least_tokens, inexact=inexact)
            store.keep_sweeping()
        self.metrics = WorkerMetrics(self._model.name, engine)
        self._supply = Supply(database, engine, self._model, settings.lease_seconds)
        self._watchdog = Watchdog(settings.stall_seconds)
        self._unsaved: list[tuple[ClaimedJob, Result]] = []
        self._next_poll = self._next_try = 0.0

    def run(self, stop: threading.Event, *, until_idle: bool = False) -> None:
        """While the database is away, the engine goes on, and its results wait here."""
        while not stop.is_set():
            in_touch = self._exchange(claiming=True)
            if len(self._engine):
                self._step()
            elif self._supply.needs_proof:
                self._prove()
            elif until_idle and in_touch:
                return
            else:
                stop.wait(POLL_SECONDS)

    def close(self, alive: Callable[[], None] = lambda: None, *, crashed: bool = False) -> None:
        """Hand the open jobs back, at no cost to them unless `crashed`, and wait for pending checkpoints."""
        self._next_try = 0.0
        if self._exchange(claiming=False):
            with suppress(DBAPIError):  # The lease then expires.
                self._supply.lease.end(crashed=crashed)
        self._engine.flush(alive)

    def _exchange(self, *, claiming: bool) -> bool:
        if time.monotonic() < self._next_try:
            return False
        try:
            self._commit()
            if claiming and (not len(self._engine) or time.monotonic() >= self._next_poll):
                self._unsaved += self._supply.top_up()
                self._next_poll = time.monotonic() + POLL_SECONDS
        except (OperationalError, InterfaceError, InternalError, IntegrityError) as error:
            log.warning("the database failed (%s); trying again", str(error.orig).partition("\n")[0])
            self._next_try = time.monotonic() + RETRY_SECONDS
            return False
        return not self._unsaved

    def _step(self) -> None:
        outcomes = None
        try:
            with self._watchdog:
                outcomes = self._engine.step()
        except Exception:
            log.exception("a step failed")
        if outcomes is None:  # Only now has the error let go of the step's memory.
            self._engine.reset()
            self._check_device()
            self._supply.crashed()
            return
        self.metrics.count_step()
        if any(isinstance(outcome, Failure) and outcome.code == Failure.code for outcome in outcomes):
            self._check_device()
        for outcome in outcomes:
            self._collect(outcome)

    def _prove(self) -> None:
        try:
            with self._watchdog:
                self._supply.proven, self._supply.needs_proof = self._engine.rehearse(), False
        except Exception:
            log.exception("a rehearsal failed")
        if not self._supply.proven:
            raise BrokenDevice("the model fails on made-up requests; check the device and the memory")

    def _check_device(self) -> None:
        with self._watchdog:
            if not self._engine.healthy():
                raise BrokenDevice("the model no longer gives the answer that it gave at the start; check the device")

    def _collect(self, outcome: Completion | Failure) -> None:
        """A job ends with its last answer, or its first failure."""
        if (held := self._supply.jobs.get(job_number(outcome.key))) is None:
            return
        job = held.job
        if isinstance(outcome, Failure):
            self._supply.drop({job.pk})
            status = 500 if outcome.code == Failure.code else 400
            self._unsaved.append((job, Result.failed(RequestError(outcome.message, code=outcome.code, status=status))))
            return
        held.completions[outcome.key] = outcome
        if not held.answered:
            return
        del self._supply.jobs[job.pk]
        self._supply.proven = True
        missed = dict(sum((Counter(each.missed) for each in held.completions.values()), Counter()))
        started_at = min(each.started_at for each in held.completions.values())
        self.metrics.count_completion(replace(outcome, missed=missed, started_at=started_at), held.submitted_at)
        if sum(missed.values()) >= LOGGED_MISS:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in missed.items())
            fields = {"job": job.id, "batch": job.batch_id, "recomputed": missed}
            log.info("%s computed tokens again: %s", job.id, reasons, extra={"fields": fields})
        self._unsaved.append((job, answered(self._model, self._engine.tokenizer, job, held.requests, held.completions)))

    def _commit(self) -> None:
        if not self._unsaved:
            return
        with self.metrics.lock:
            with self._database.write() as connection:
                results = {job.pk: result for job, result in self._unsaved}
                committed = leases.commit(connection, self._supply.lease.pk, results)
            saved, self._unsaved = self._unsaved, []
            for job, result in saved:
                accepted = job.pk in committed.job_pks
                self.metrics.count(result, committed=accepted)
                event("job ended" if accepted else "result refused", job=job.id, batch=job.batch_id, **result.summary())
        if committed.ended_a_batch:
            self._on_batch_ended()
