"""Runs batches on this machine, in an embedded service: for one run that can be resumed, or for a program's life."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO

from prefixq.batches.errors import RunError
from prefixq.batches.input import BatchInput, content_id
from prefixq.batches.output import Layout
from prefixq.batches.progress import FAILURES_KEPT, Deliver, OnNotice, OnProgress, Outcome, Progress, ignore
from prefixq.batches.tables.destination import Destination
from prefixq.protocol.objects import Json, batch_object, output_line
from prefixq.store import batches, files, jobs, models
from prefixq.store.columns import Record
from prefixq.store.database import Database, StoreError
from prefixq.store.folder import Folder, read_parts
from prefixq.store.models import ModelInfo
from prefixq.store.schema import DEFAULT_TENANT, ENDED_BATCH
from prefixq_worker.embedded.process import WorkerProcess
from prefixq_worker.embedded.service import Embedded, lock_path, only_process
from prefixq_worker.inference.settings import WorkerSettings

POLL_SECONDS = 0.1
PROGRAM_SCOPE = "program-"
RESUMABLE_SECONDS = 30 * 86400


@dataclass(frozen=True, kw_only=True)
class LocalSetup:
    """Where a run keeps its state, and which model answers it."""

    data_dir: Path
    database: Database
    """Its schema must be up to date."""
    contents: Folder
    """Holds the input file while the run is unfinished."""
    model_path: Path
    model: ModelInfo
    settings: WorkerSettings

    def embedded(self, scope: str, started_ahead: WorkerProcess | None = None) -> Embedded:
        """Raises StoreError if another process serves the scope."""
        _forget_abandoned(self, sparing=scope)
        return Embedded(
            self.database,
            self.contents,
            self.data_dir,
            scope,
            self.model_path,
            self.model,
            self.settings,
            started_ahead=started_ahead,
        )


def run_batch(
    source: BatchInput,
    output: Destination,
    setup: LocalSetup,
    *,
    on_progress: OnProgress = ignore,
    on_notice: OnNotice = ignore,
    started_ahead: WorkerProcess | None = None,
) -> Outcome:
    """Runs every line, and writes the results to `output` in input order.

    Finished results are kept until the output is safely written, so after an interruption the same call resumes. Until
    then they are also in the output's `partial`. Raises RunError if the batch is refused or the worker fails, and
    StoreError if the same run is under way elsewhere.
    """
    layout = Layout.of(source)
    with setup.embedded(_run_scope(source.file, output, setup.model), started_ahead) as service:
        started = time.monotonic()
        batch = _resume(service, on_notice) or _submit(service, source.file, f"file-{service.scope}")
        try:
            batch = _wait(service, batch, on_progress)
        except (KeyboardInterrupt, RunError):
            service.stop()
            _write_partial(service, batch.pk, layout, output, on_notice)
            raise
        if batch.completed or not batch.errors:
            layout.write(output, _results(service, batch.pk))
        outcome = _outcome(service, batch, started)
        service.stop()
        _forget_scope(setup, service.scope)
    if batch.errors:
        kept = f" The results that had finished are in {output.path}." if batch.completed else ""
        raise RunError(batch.errors[0]["message"] + kept)
    return outcome


class LoadedModel:
    """Runs one batch after another. None can be resumed, but their stored answers outlast it."""

    def __init__(self, service: Embedded) -> None:
        self._service = service

    def wait_until_ready(self) -> None:
        """Raises RunError if the model cannot be loaded."""
        while not self._service.supervisor.ready():
            time.sleep(POLL_SECONDS)
            _raise_failure(self._service)

    def run(self, source: BatchInput, deliver: Deliver, on_progress: OnProgress = ignore) -> Outcome:
        """Raises RunError if the batch is refused or the worker fails. An interruption cancels the batch."""
        service = self._service
        started = time.monotonic()
        file_id = f"file-{service.scope}-{secrets.token_hex(4)}"
        batch = _submit(service, source.file, file_id)
        try:
            batch = _wait(service, batch, on_progress)
            if batch.errors:
                raise RunError(batch.errors[0]["message"])
            deliver(_results(service, batch.pk))
            return _outcome(service, batch, started)
        finally:
            self._forget(batch, file_id)

    def _forget(self, batch: Record, file_id: str) -> None:
        service = self._service
        if batch.status not in ENDED_BATCH:
            with service.database.write() as connection:
                batches.start_cancelling(connection, batch.pk)
            service.wake()
            with suppress(RunError):
                _wait(service, batch, ignore)
        with service.database.write() as connection:
            batches.forget(connection, batch.pk, file_id)
        service.contents.delete(file_id)


@contextmanager
def loaded_model(setup: LocalSetup) -> Iterator[LoadedModel]:
    """Starts loading the model, and keeps it until the block ends."""
    with setup.embedded(PROGRAM_SCOPE + secrets.token_hex(16)) as service:
        try:
            yield LoadedModel(service)
        finally:
            service.stop()
            _forget_scope(setup, service.scope)


def _run_scope(file: IO[bytes], output: Destination, model: ModelInfo) -> str:
    """Names a run by what decides its results. Threads or memory may change between attempts; the input may not."""
    destination = output.path if output.is_stream else output.path.resolve()
    context = (str(destination), model.name, model.fingerprint, model.context_length, model.default_max_tokens)
    return f"run-{content_id(file, context)}"


def _resume(service: Embedded, on_notice: OnNotice) -> Record | None:
    """Returns the batch that an interrupted attempt at this run left, if there is one."""
    with service.database.read() as connection:
        earlier = batches.page(connection, DEFAULT_TENANT, None, 1, service.scope)
    if not earlier:
        return None
    batch = earlier[0]
    done = batch.completed + batch.failed
    if done:
        on_notice(f"Resuming: {done:,} of {batch.total:,} requests are done.")
    return batch


def _submit(service: Embedded, file: IO[bytes], file_id: str) -> Record:
    file.seek(0)
    size = service.contents.write(file_id, read_parts(file))
    with service.database.write() as connection:
        files.add(connection, file_id, None, scope=service.scope, filename="input.jsonl", purpose="batch", bytes=size)
        batch = batches.create(connection, service.scope, file_id, model_pk=service.model_pk)
    service.wake()
    return batch


def _wait(service: Embedded, batch: Record, on_progress: OnProgress) -> Record:
    """Returns the batch once it has ended."""
    supervisor = service.supervisor
    tokens_before = supervisor.workload.computed_tokens
    share = 0.0
    while batch.status not in ENDED_BATCH:
        service.wait_for_dispatcher(POLL_SECONDS)
        _raise_failure(service)
        with service.database.read() as connection:
            batch = batches.by_key(connection, batch.pk)
        workload = supervisor.workload
        workload = replace(workload, computed_tokens=max(0, workload.computed_tokens - tokens_before))
        share = max(share, workload.share_done(batch.completed + batch.failed, batch.total))
        on_progress(Progress(batch_object(batch), supervisor.ready(), workload.computed_tokens, share))
    return batch


def _raise_failure(service: Embedded) -> None:
    failure = service.supervisor.failure or service.dispatcher.last_error
    if failure:
        raise RunError(str(failure))


def _results(service: Embedded, batch_pk: int) -> Iterator[Json]:
    """Yields the output lines of the requests that have ended, in input order."""
    with service.database.read() as connection:
        lines = map(output_line, jobs.outputs(connection, batch_pk))
        yield from (line for line in lines if line["response"] or line["error"])


def _outcome(service: Embedded, batch: Record, started: float) -> Outcome:
    with service.database.read() as connection:
        failed_jobs = islice(jobs.outputs(connection, batch.pk, False), min(batch.failed, FAILURES_KEPT))
        first_failures = [output_line(job) for job in failed_jobs]
    return Outcome(batch=batch_object(batch), seconds=time.monotonic() - started, first_failures=first_failures)


def _write_partial(service: Embedded, batch_pk: int, layout: Layout, output: Destination, on_notice: OnNotice) -> None:
    with service.database.read() as connection:
        batch = batches.by_key(connection, batch_pk)
    if batch.completed and not output.is_stream:
        layout.write(output.partial(), _results(service, batch_pk), finished_only=True)
        on_notice(f"What has finished is in {output.partial().path}.")


def _forget_scope(setup: LocalSetup, scope: str) -> None:
    """Deletes the rows and files of a scope that nobody serves."""
    with setup.database.write() as connection:
        file_ids = batches.forget_scope(connection, scope)
    for file_id in file_ids:
        setup.contents.delete(file_id)


def _forget_abandoned(setup: LocalSetup, sparing: str) -> None:
    """Deletes what killed programs have left in this data folder, and runs that nobody has resumed for long."""
    with setup.database.read() as connection:
        ages = models.ages_of_runs(connection)
    for scope, seconds in ages.items():
        was_killed = scope.startswith(PROGRAM_SCOPE) and lock_path(setup.data_dir, scope).exists()
        if scope != sparing and (was_killed or seconds > RESUMABLE_SECONDS):
            with suppress(StoreError, OSError), only_process(setup.data_dir, scope):  # A live one holds its lock.
                _forget_scope(setup, scope)
