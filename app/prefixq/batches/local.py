"""Runs a batch on this machine, in an embedded service that lives as long as the run."""

import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from prefixq.batches.errors import RunError
from prefixq.batches.input import BatchInput, content_id
from prefixq.batches.output import OutputFormat, is_stream
from prefixq.batches.progress import FAILURES_KEPT, OnNotice, OnProgress, Outcome, Progress, ignore
from prefixq.protocol.objects import batch_object, output_line
from prefixq.store import batches, files, jobs
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder, read_parts
from prefixq.store.models import ModelInfo
from prefixq.store.schema import DEFAULT_TENANT, ENDED_BATCH
from prefixq_worker.embedded.service import Embedded
from prefixq_worker.inference.settings import WorkerSettings

POLL_SECONDS = 0.2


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


def run_batch(
    source: BatchInput,
    output: Path,
    setup: LocalSetup,
    *,
    on_progress: OnProgress = ignore,
    on_notice: OnNotice = ignore,
) -> Outcome:
    """Runs every line, and writes the results to `output` in input order.

    Finished results are kept until the output is safely written, so after an interruption the same call resumes.
    Raises RunError if the batch is refused or the worker fails, and StoreError if the same run is under way elsewhere.
    """
    scope = _run_scope(source.file, output, setup.model)
    service = Embedded(
        setup.database, setup.contents, setup.data_dir, scope, setup.model_path, setup.model, setup.settings
    )
    with service:
        started = time.monotonic()
        batch = _resume(service, on_notice) or _submit(service, source.file)
        batch = _wait(service, batch, on_progress)
        if batch.errors and not batch.completed:
            _forget(service)
            raise RunError(batch.errors[0]["message"])
        with service.database.read() as connection:
            OutputFormat.of(source).write(output, map(output_line, jobs.outputs(connection, batch.pk)))
            failed_jobs = islice(jobs.outputs(connection, batch.pk, False), min(batch.failed, FAILURES_KEPT))
            first_failures = [output_line(job) for job in failed_jobs]
        seconds = time.monotonic() - started
        _forget(service)
    if batch.errors:
        raise RunError(f"{batch.errors[0]['message']} The results that had finished are in {output}.")
    return Outcome(batch=batch_object(batch), seconds=seconds, first_failures=first_failures)


def _run_scope(file: IO[bytes], output: Path, model: ModelInfo) -> str:
    """Names a run by what decides its results. Threads or memory may change between attempts; the input may not."""
    destination = output if is_stream(output) else output.resolve()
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


def _submit(service: Embedded, file: IO[bytes]) -> Record:
    file.seek(0)
    file_id = f"file-{service.scope}"
    size = service.contents.write(file_id, read_parts(file))
    with service.database.write() as connection:
        files.add(connection, file_id, None, scope=service.scope, filename="input.jsonl", purpose="batch", bytes=size)
        batch = batches.create(connection, service.scope, file_id, model_pk=service.model_pk)
    service.wake()
    return batch


def _wait(service: Embedded, batch: Record, on_progress: OnProgress) -> Record:
    """Returns the batch once it has ended."""
    while batch.status not in ENDED_BATCH:
        time.sleep(POLL_SECONDS)
        failure = service.supervisor.failure or service.dispatcher.last_error
        if failure:
            raise RunError(str(failure))
        with service.database.read() as connection:
            batch = batches.by_key(connection, batch.pk)
        on_progress(Progress(batch_object(batch), model_loaded=service.supervisor.capacity is not None))
    return batch


def _forget(service: Embedded) -> None:
    """Stops the service, and deletes the run's rows and files."""
    service.stop()
    with service.database.write() as connection:
        file_ids = batches.forget_scope(connection, service.scope)
    for file_id in file_ids:
        service.contents.delete(file_id)
