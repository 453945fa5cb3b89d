"""Checks a batch's whole file before any of it runs."""

import io
from collections.abc import Sequence
from dataclasses import asdict

from prefixq.protocol.batch_file import Problem, Survey
from prefixq.protocol.errors import RequestError
from prefixq.store import batches, models
from prefixq.store.batch_log import log_refusal, log_start
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq_worker.dispatch.input_file import ChecksummedFile, InputDamaged
from prefixq_worker.dispatch.task import Task

GONE = Problem("file_not_found", "The input file is gone. Upload it again.")
DAMAGED = Problem("file_damaged", "The stored input file was cut off or changed after its upload. Upload it again.")


def validate(database: Database, contents: Folder, batch: Record, task: Task) -> Record:
    """Fail a batch whose file is malformed, or pin it to its model and start it. Returns the batch as it then is."""
    named_models: dict[str | None, int] = {}
    total = 0
    checksums = None
    try:
        survey, checksums = _survey(database, contents, batch, task)
        problems = survey.problems
        named_models = survey.models
        total = survey.total
    except FileNotFoundError:
        problems = [GONE]
    except InputDamaged:
        problems = [DAMAGED]
    with database.write() as connection:
        model_pk = batch.model_pk
        if model_pk is None and not problems:
            model_pk, problems = _first_known(models.current(connection, batch.scope), named_models or {None: 1})
        if problems:
            errors = [asdict(problem) for problem in problems]
            moved = batches.move(connection, batch.pk, "validating", "failed", errors=errors)
        else:
            found = {"total": total, "model_pk": model_pk, "input_checksums": checksums, "crashes": 0}
            moved = batches.move(connection, batch.pk, "validating", "in_progress", **found)
        batch = batches.by_key(connection, batch.pk)
    if moved and problems:
        log_refusal(batch, total)
    elif moved:
        log_start(batch)
    return batch


def _survey(database: Database, contents: Folder, batch: Record, task: Task) -> tuple[Survey, bytes]:
    """Return the file's survey and checksums. Raises InputDamaged if it lacks the size that it was stored with."""
    with database.read() as connection:
        stored_size = batches.input_size(connection, batch)
    with contents.open(batch.input_file_id) as file:
        checksummed = ChecksummedFile(file)
        survey = Survey(io.BufferedReader(checksummed), batch.endpoint, task.spend_and_yield)
        file.seek(0, io.SEEK_END)
        size = file.tell()
    if stored_size and size != stored_size:
        raise InputDamaged
    return survey, checksummed.checksums()


def _first_known(served: Sequence[Record], named: dict[str | None, int]) -> tuple[int | None, list[Problem]]:
    """Return the first of the named models that is served, or else a problem for each name at its line."""
    problems = []
    for name, line in named.items():
        try:
            return models.choose(served, name).pk, []
        except RequestError as error:
            problems.append(Problem("model_not_found", str(error), line, "body.model"))
    return None, problems
