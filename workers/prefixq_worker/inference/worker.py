"""The half of a worker that steps the engine. It reaches the database only by messages to the `DatabaseThread`."""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable

from prefixq.store import models
from prefixq.store.answers import AnswerLimits
from prefixq.store.claims import ClaimedJob
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.results import Result
from prefixq_engine.engine import Engine
from prefixq_engine.errors import ModelError
from prefixq_engine.request import Completion, Failure
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_worker.inference.answer_keys import AnswerKeys
from prefixq_worker.inference.answer_reuse import AnswerReuse
from prefixq_worker.inference.checkpoint_store import CheckpointStore
from prefixq_worker.inference.database_thread import DatabaseThread
from prefixq_worker.inference.engine_jobs import EngineJobs, is_model_error
from prefixq_worker.inference.messages import Crashed, Failed, Finished, JobsQueued, NewLease, Poll, Polled, Reply
from prefixq_worker.inference.metrics import WorkerMetrics
from prefixq_worker.inference.requests import RequestBuilder
from prefixq_worker.inference.responses import ResultBuilder
from prefixq_worker.inference.settings import WorkerSettings
from prefixq_worker.inference.watchdog import Watchdog
from prefixq_worker.inference.workload import Workload

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
CALM_POLL_SECONDS = 0.25
"""For a busy worker whose queue is empty, if it gets hints. Each poll takes a core from the steps for a moment."""
STEPS_TO_CLAIM = 4
"""From a poll until its jobs can start, with their checkpoints looked up, a GPU runs about so many steps."""


class BrokenDevice(Exception):
    """The model no longer works as it did at the start. No job is to blame."""


class Worker:
    """Runs one model's jobs. Only `close` waits for the database.

    All methods but `hint_at_jobs` belong to one thread.
    """

    def __init__(
        self,
        engine: Engine,
        model: Record,
        database_thread: DatabaseThread,
        metrics: WorkerMetrics,
        *,
        stall_seconds: float,
        poll_seconds: float = POLL_SECONDS,
    ) -> None:
        self.metrics = metrics
        self._engine = engine
        self._database_thread = database_thread
        self._poll_seconds = poll_seconds
        self._watchdog = Watchdog(stall_seconds)
        results = ResultBuilder(engine.tokenizer, model_name=model.name, model_fingerprint=model.fingerprint)
        self._jobs = EngineJobs(engine, _request_builder(engine, model), results, metrics)

        self._lease_pk: int | None = None
        """The lease that all jobs in the engine were claimed under."""
        self._proven = False
        """Only an engine that is known to work takes suspects, so that a broken one fails no good job."""
        self._awaiting_reply = False
        self._polled_at = -math.inf
        self._queue_was_empty = False
        self._gets_hints = False
        self._has_hint = False
        """Whether one has come since the last poll was sent."""
        self._idle = False
        """Whether the last poll found no work for an empty engine. All results were committed before it."""

    def run(
        self, stop: threading.Event, *, until_idle: bool = False, after_round: Callable[[], None] = lambda: None
    ) -> None:
        """Run jobs until `stop` is set or, with `until_idle`, until none is left and all results are committed.

        Raises BrokenDevice, or whatever the database thread could not handle. Call `close` afterwards.
        """
        self._idle = False
        while not stop.is_set() and not (until_idle and self._idle):
            self.advance(self._seconds_to_spare())
            after_round()

    def hint_at_jobs(self) -> None:
        """Say that jobs may have been queued. Any thread may. If a hint is lost, they only start a little later."""
        self._database_thread.hint_at_jobs()

    def workload(self) -> Workload:
        engine = self._engine
        return Workload(computed_tokens=engine.computed_tokens, jobs=len(self._jobs), tokens_left=engine.tokens_left())

    def advance(self, wait_seconds: float) -> None:
        """Do one round: take the replies that have come, poll if that is due, and run a step if there are jobs."""
        for reply in self._database_thread.replies(wait_seconds):
            self._handle(reply)
        if not self._awaiting_reply and self._seconds_to_next_poll() <= 0:
            self._poll()
        if self._jobs:
            self._step()

    def close(self, alive: Callable[[], None] = lambda: None, *, crashed: bool = False) -> None:
        """Commit the results, give the other jobs back, and write the pending checkpoints.

        If `crashed`, that counts against the jobs in the engine. Calls `alive` every second while it writes.
        """
        if crashed:
            self._report_crash()
        self._database_thread.stop()
        gc.unfreeze()
        self._engine.flush(alive)

    def _seconds_to_spare(self) -> float:
        """Return how long the next round may wait for a reply."""
        if self._jobs:
            return 0
        return self._poll_seconds if self._awaiting_reply else self._seconds_to_next_poll()

    def _seconds_to_next_poll(self) -> float:
        if not self._jobs and (self._has_hint or not self._idle):  # If it is not idle, it has just run dry.
            return 0
        is_calm = self._jobs and self._queue_was_empty and self._gets_hints and not self._has_hint
        interval = CALM_POLL_SECONDS if is_calm else self._poll_seconds
        return self._polled_at + interval - time.monotonic()

    def _poll(self) -> None:
        poll = Poll(lease_pk=self._lease_pk, jobs=self._jobs.jobs(), waiting=self._jobs.waiting(), proven=self._proven)
        self._database_thread.send(poll)
        self._awaiting_reply = True
        self._has_hint = False
        self._idle = False

    def _handle(self, reply: Reply) -> None:
        if isinstance(reply, Failed):
            raise reply.error
        if isinstance(reply, JobsQueued):
            self._gets_hints = True
            self._has_hint = True
            return
        self._awaiting_reply = False
        if isinstance(reply, NewLease):
            self._jobs.cancel(self._jobs.pks())
            self._lease_pk = reply.lease_pk
        elif reply.poll.lease_pk == self._lease_pk:  # Otherwise a crash has ended that lease, and freed its claim.
            self._apply(reply)

    def _apply(self, reply: Polled) -> None:
        self._polled_at = reply.answered_at
        self._queue_was_empty = reply.found_queue_empty
        self._jobs.cancel(reply.lost_job_pks)
        if reply.claim.jobs:
            self._send_results(self._jobs.submit(reply.claim))
            return
        was_empty = not reply.poll.jobs and not reply.spared_jobs
        if was_empty and reply.passed_over_suspects:
            self._rehearse()
        elif was_empty:
            self._idle = True

    def _step(self) -> None:
        outcomes = self._try_step()
        if outcomes is None:
            self._engine.reset()
            self._check_device()
            self._report_crash()
            return
        self.metrics.count_step()
        if any(map(is_model_error, outcomes)):
            self._check_device()
        results = self._jobs.collect(outcomes)
        if any(result.status == "completed" for _, result in results):
            self._proven = True
        self._send_results(results)

    def _try_step(self) -> list[Completion | Failure] | None:
        """Return None if the step raises. The error is dropped here, and with it the memory that the step holds."""
        try:
            with self._watchdog:
                return self._engine.step()
        except Exception:
            log.exception("a step failed")
            return None

    def _send_results(self, results: list[tuple[ClaimedJob, Result]]) -> None:
        if results:
            self._database_thread.send(Finished(tuple(results)))

    def _report_crash(self) -> None:
        """End the lease, and blame the jobs that the engine has. A claim that is still on its way is not blamed."""
        if self._lease_pk is not None:
            self._database_thread.send(Crashed(self._lease_pk, self._jobs.pks()))
        self._jobs.cancel(self._jobs.pks())
        self._lease_pk = None
        self._proven = False

    def _rehearse(self) -> None:
        try:
            with self._watchdog:
                self._proven = self._engine.rehearse()
        except Exception:
            log.exception("a rehearsal failed")
        if not self._proven:
            raise BrokenDevice("the model fails on made-up requests; check the device and the memory")

    def _check_device(self) -> None:
        with self._watchdog:
            healthy = self._engine.healthy()
        if not healthy:
            raise BrokenDevice("the model no longer gives the answer that it gave at the start; check the device")


def start_engine(file: GGUFFile, settings: WorkerSettings) -> Engine:
    """Load a model and check it. Raises ModelError if it cannot answer, so that it never claims and fails jobs."""
    engine = Engine(file, settings.engine)
    if not engine.healthy():
        raise ModelError(f"{file.paths[0]} gives no numbers here, or not the same twice; check the file and the device")
    log.info("the model runs on %s (numerics %s)", engine.backend.name, engine.backend.numerics.name())
    return engine


def answer_reuse(engine: Engine, model: Record, limits: AnswerLimits, *, enabled: bool = True) -> AnswerReuse:
    """Return what reuses the answers that this engine would give."""
    keys = AnswerKeys(model.fingerprint, engine.backend.numerics.name(), _request_builder(engine, model))
    return AnswerReuse(model, keys if enabled else None, limits)


def _request_builder(engine: Engine, model: Record) -> RequestBuilder:
    return RequestBuilder(
        context_length=model.context_length, cache_capacity=engine.capacity, default_max_tokens=model.default_max_tokens
    )


def start_worker(
    database: Database,
    engine: Engine,
    model_pk: int,
    settings: WorkerSettings,
    on_batch_ended: Callable[[], None],
    on_single_job_ended: Callable[[], None] = lambda: None,
) -> Worker:
    """Take a lease and start the database thread, which calls the callbacks. The caller must `close` the worker."""
    with database.read() as connection:
        model = models.get(connection, model_pk)
    if settings.checkpoints and settings.engine.reuse:
        store = CheckpointStore(database, settings.checkpoints, model.name)
        engine.use_store(
            store, model.fingerprint, settings.checkpoints.least_tokens, inexact=settings.checkpoints.inexact
        )
        store.keep_sweeping()
    metrics = WorkerMetrics(model.name, engine)
    least_waiting = STEPS_TO_CLAIM * (engine.limits.admissions or 0)
    reuse = answer_reuse(engine, model, settings.answers, enabled=settings.engine.reuse)
    database_thread = DatabaseThread(
        database,
        model_pk,
        settings.lease_seconds,
        metrics.results,
        reuse,
        on_batch_ended,
        least_waiting,
        on_single_job_ended,
    )
    database_thread.start()
    gc.freeze()  # Until `close`. Searching all of torch and the vocabulary for garbage would stop the steps for 0.3 s.
    return Worker(engine, model, database_thread, metrics, stall_seconds=settings.stall_seconds)
