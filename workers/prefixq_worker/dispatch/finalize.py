"""Writes the result files of a batch whose jobs have all ended."""

from collections.abc import Iterator

import msgspec
import numpy as np
from sqlalchemy import Connection

from prefixq.protocol.objects import output_line
from prefixq.protocol.requests import Options
from prefixq.store import batches, files, jobs, prompts, results, several_prompts
from prefixq.store.batch_log import log_end
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq.store.models import SERVICE
from prefixq.store.paging import Page
from prefixq.store.schema import ENDED_BATCH
from prefixq_engine.analysis.optimum import optimum_tokens
from prefixq_engine.tokens import Tokens
from prefixq_worker.dispatch.task import Task

OPTIMUM_BYTES = 256 << 20
"""A batch whose distinct prompts take more memory than this gets no optimum."""


def finalize(database: Database, contents: Folder, batch_pk: int, task: Task) -> None:
    """Write the result files and end the batch. Safe to repeat after a kill: the files get the same ids again.

    Does nothing if the batch still has open lines, or has ended.
    """
    with database.write() as connection:
        batch = batches.by_key(connection, batch_pk)
        if batch.status in ENDED_BATCH or batch.completed + batch.failed < batch.total:
            return
        batches.move(connection, batch.pk, "in_progress", "finalizing")
        batch = batches.by_key(connection, batch_pk)
        status = _final_status(connection, batch)
    optimum = optimum_tokens(_salted_prompts(database, batch, task), OPTIMUM_BYTES)
    sizes = _write_files(database, contents, batch, task)

    file_ids = {f"{kind}_file_id": _file_id(batch, kind) for kind in sizes}
    with database.write() as connection:
        if not batches.move(connection, batch.pk, batch.status, status, optimum_tokens=optimum, **file_ids):
            return
        batches.drop_chunks(connection, batch.pk)
        for kind, size in sizes.items():
            _add_file_row(connection, batch, kind, size)
        batch = batches.by_key(connection, batch_pk)
    log_end(batch)


def _salted_prompts(database: Database, batch: Record, task: Task) -> Iterator[tuple[str | None, Tokens]]:
    line = 0
    while True:
        with database.read() as connection:
            page = jobs.prompt_page(connection, batch.pk, line)
        if not page:
            return
        for job, packed in page:
            line = job.line
            options = Options(**job.options)
            tokens = np.frombuffer(packed, prompts.DTYPE)
            for prompt in several_prompts.split(options, tokens):
                yield options.salt(batch.tenant), prompt
                task.spend_and_yield(prompt.nbytes)


def _final_status(connection: Connection, batch: Record) -> str:
    if batch.status == "cancelling":
        return "cancelled"
    if batch.ending == "failed":
        return "failed"
    # A window that ended when all lines had run has cost nothing. Errors say that lines were given up.
    if batch.status == "validating" or batch.errors or jobs.any_expired(connection, batch.pk):
        return "expired"
    return "completed"


def _write_files(database: Database, contents: Folder, batch: Record, task: Task) -> dict[str, int]:
    """Write the "output" file and the "error" file, each if it has any lines. Returns their sizes by kind."""
    if batch.scope != SERVICE:  # `prefixq run` writes its one file itself.
        return {}
    sizes = {}
    for kind, line_count in (("output", batch.completed), ("error", batch.failed)):
        if line_count:
            lines = _json_lines(database, batch, task, completed=kind == "output")
            sizes[kind] = contents.write(_file_id(batch, kind), lines)
    return sizes


def _add_file_row(connection: Connection, batch: Record, kind: str, size: int) -> None:
    files.add(
        connection,
        _file_id(batch, kind),
        batch.output_lifetime,
        scope=batch.scope,
        tenant=batch.tenant,
        filename=f"{batch.id}_{kind}.jsonl",
        purpose="batch_output",
        bytes=size,
    )


def _file_id(batch: Record, kind: str) -> str:
    return f"file-{batch.id.removeprefix('batch_')}-{kind}"


def _json_lines(database: Database, batch: Record, task: Task, *, completed: bool) -> Iterator[bytes]:
    """Yield a result file's bytes. No result is parsed, since as objects it would take several times its size."""
    line = 0
    while True:
        with database.read() as connection:
            page = jobs.output_page(connection, batch.pk, line, completed, results.RAW_OUTPUT_COLUMNS)
        if not page:
            return
        line = page[-1].line
        yield from _encoded(page, task)
        del page  # One result may be far larger than a slice.
        if task.is_spent:
            task.pause()


def _encoded(page: Page, task: Task) -> Iterator[bytes]:
    for job in page:
        encoded = msgspec.json.encode(output_line(job))
        task.spend(len(encoded))
        yield encoded
        yield b"\n"
