"""The task that starts a batch: validate its file, then tokenise its lines and queue their jobs."""

import logging
from collections.abc import Sequence
from functools import partial

from prefixq.protocol.batch_file import Line
from prefixq.protocol.errors import RequestError, quoted
from prefixq.store import batches, models
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq.store.jobs import Prepared
from prefixq.store.results import Result
from prefixq_worker.dispatch.input_file import InputDamaged
from prefixq_worker.dispatch.lines import UnreadLines
from prefixq_worker.dispatch.prompter import Prompter, Prompters
from prefixq_worker.dispatch.task import Task
from prefixq_worker.dispatch.validate import DAMAGED, validate

log = logging.getLogger(__name__)


def start_batch(database: Database, contents: Folder, prompters: Prompters, batch: Record, task: Task) -> None:
    """Take a batch from wherever it stands to where only workers have work to do, or mark it to end as failed.

    Raises what the folder raises, since a file may come back, as a folder that is mounted late does.
    """
    if batch.status == "validating":
        batch = validate(database, contents, batch, task)
    if batch.status != "in_progress" or batch.prepared == batch.total:
        return
    with database.read() as connection:
        served = models.current(connection, batch.scope)
    prepare_line = partial(_prepare_line, prompters[batch.model_pk], served, batch)
    try:
        UnreadLines(database, contents, batch, task).store(prepare_line)
    except InputDamaged:
        log.error("%s fails, because its input file has changed", batch.id, extra={"fields": {"batch": batch.id}})
        with database.write() as connection:
            batches.give_up_unread(connection, batch.pk, DAMAGED.code, DAMAGED.message)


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
