"""The prepare task: check submissions, tokenise them and queue their jobs."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from prefixq.logs import event
from prefixq.protocol.batch_file import Line, Problem, Survey, read_lines
from prefixq.protocol.errors import RequestError, quoted
from prefixq.store import batches, jobs, models, results
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq.store.jobs import Prepared
from prefixq.store.results import Result
from prefixq_worker.dispatch.prompter import Prompter, Prompters

SINGLE_JOBS_AT_ONCE = 32
SLICE_LINES = 500
SLICE_SECONDS = 0.5
HOLD_SECONDS = 10.0
"""A batch's jobs wait this long at most for its other lines, whose forks the worker would not know otherwise."""


def prepare_received(database: Database, prompters: Prompters, scope: str) -> bool:
    """Queue some of the jobs that were submitted singly. Returns whether there were any."""
    with database.read() as connection:
        received = jobs.received(connection, scope, limit=SINGLE_JOBS_AT_ONCE)
    of_model = {model_pk: prompters[model_pk] for model_pk in {job.model_pk for job in received}}
    prepared = {
        job.pk: of_model[job.model_pk].prepare(job.tenant, job.url, job.body, job.created_at, in_batch=False)
        for job in received
    }
    if prepared:
        with database.write() as connection:
            jobs.enqueue(connection, prepared)
    return bool(prepared)


def validate(database: Database, contents: Folder, batch: Record) -> None:
    """Fail a batch whose file is malformed, or pin it to its model and start it."""
    named_models: dict[str | None, int] = {}
    total = 0
    try:
        with contents.open(batch.input_file_id) as file:
            survey = Survey(file, batch.endpoint)
        problems = survey.problems
        named_models = survey.models
        total = survey.total
    except FileNotFoundError:
        problems = [Problem("file_not_found", "The input file is gone. Upload it again.")]
    with database.write() as connection:
        model_pk = batch.model_pk
        if model_pk is None and not problems:
            model_pk, problems = _first_known(models.current(connection, batch.scope), named_models or {None: 1})
        if problems:
            batches.move(connection, batch.pk, "validating", "failed", errors=[asdict(item) for item in problems])
        else:
            batches.move(connection, batch.pk, "validating", "in_progress", total=total, model_pk=model_pk)
    event("batch refused" if problems else "batch started", batch=batch.id, requests=total)


def prepare_batch(database: Database, contents: Folder, prompters: Prompters, batch: Record) -> Iterator[bool]:
    """Turn a batch's remaining lines into jobs, and yield True after each slice of them.

    Ends early if another dispatcher has prepared the same lines. Raises OSError if the file is gone or has changed.
    """
    with database.read() as connection:
        served = models.current(connection, batch.scope)
    prompter = prompters[batch.model_pk]
    lines = _remaining_lines(contents, batch)
    released = False
    while batch.prepared < batch.total:
        prepared = _prepare_slice(prompter, served, batch, lines)
        if not prepared:
            raise OSError(f"the input file of {batch.id} has changed on disk")
        with database.write() as connection:
            if not batches.count_prepared(connection, batch.pk, batch.prepared, len(prepared)):
                return
            batch = batches.by_key(connection, batch.pk)
            hold_is_over = batch.prepared == batch.total or batch.now > batch.in_progress_at + HOLD_SECONDS
            may_run = hold_is_over and early_ending(batch) is None
            jobs.add_lines(connection, batch, prepared, held=not may_run)
            if may_run and not released:
                jobs.release(connection, batch.pk)
                released = True
        yield True


def early_ending(batch: Record) -> Result | None:
    """Return the result that a cancelled or overdue batch's open jobs end with, and None for any other batch."""
    if batch.status == "cancelling":
        return results.BATCH_CANCELLED
    if batch.expires_at is not None and batch.now > batch.expires_at:
        return results.BATCH_EXPIRED
    return None


def _prepare_slice(
    prompter: Prompter, served: Sequence[Record], batch: Record, lines: Iterator[Line]
) -> list[tuple[Line, Prepared | Result]]:
    ending = early_ending(batch)
    deadline = time.monotonic() + SLICE_SECONDS
    prepared = []
    for line in lines:
        prepared.append((line, ending or _prepare_line(prompter, served, batch, line)))
        if len(prepared) == SLICE_LINES or time.monotonic() > deadline:
            break
    return prepared


def _remaining_lines(contents: Folder, batch: Record) -> Iterator[Line]:
    with contents.open(batch.input_file_id) as file:
        for index, line in enumerate(read_lines(file, batch.endpoint)):
            if index >= batch.prepared and isinstance(line, Line):
                yield line


def _first_known(served: Sequence[Record], named: dict[str | None, int]) -> tuple[int | None, list[Problem]]:
    """Return the first of the named models that is served, or else a problem for each name at its line."""
    problems = []
    for name, line in named.items():
        try:
            return models.choose(served, name).pk, []
        except RequestError as error:
            problems.append(Problem("model_not_found", str(error), line, "body.model"))
    return None, problems


def _prepare_line(prompter: Prompter, served: Sequence[Record], batch: Record, line: Line) -> Prepared | Result:
    name = line.body.get("model") if isinstance(line.body, dict) else None
    if batch.scope == models.SERVICE and name not in (None, batch.model_name):
        return Result.failed(_other_model_error(served, batch, name))
    return prompter.prepare(batch.tenant, line.url, line.body, batch.created_at, in_batch=True)


def _other_model_error(served: Sequence[Record], batch: Record, name: object) -> RequestError:
    message = f"This batch runs on {quoted(batch.model_name)}, and the line names {quoted(name)}."
    if any(model.name == name for model in served):
        return RequestError(f"{message} Use one model per batch.", code="mismatched_model", param="model")
    return RequestError(f"{message} That model is not served here.", code="model_not_found", param="model", status=404)
