"""A batch file's way through the embedded service, from the user's disk and back."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import typer

from prefixq.cli.batch_input import PROBLEMS_SHOWN as PROBLEMS_SHOWN
from prefixq.cli.batch_input import batch_input
from prefixq.cli.batch_output import BatchOutput, is_stream
from prefixq.cli.batch_output import check_output as check_output
from prefixq.cli.failure import fail
from prefixq.cli.report import BatchProgress, print_summary
from prefixq.cli.table_options import TableOptions
from prefixq.protocol.objects import output_line
from prefixq.store import batches, files, jobs
from prefixq.store.columns import Record
from prefixq.store.folder import read_parts
from prefixq.store.models import ModelCard
from prefixq.store.schema import DEFAULT_TENANT, ENDED_BATCH
from prefixq_worker.embedded.service import Embedded


@contextmanager
def checked_input(path: Path) -> Iterator[IO[bytes]]:
    """A batch file as it is."""
    with batch_input(path, TableOptions()) as given:
        yield given.file


def run_scope(source: IO[bytes], output: Path, card: ModelCard) -> str:
    """Names a run by what decides its results. Threads or memory may change between attempts; the input may not."""
    source.seek(0)
    destination = output if is_stream(output) else output.resolve()
    digest = hashlib.sha256(
        ascii((str(destination), card.name, card.fingerprint, card.context_length, card.default_max_tokens)).encode()
    )
    for part in read_parts(source):
        digest.update(part)
    return f"run-{digest.hexdigest()[:32]}"


def run_batch(embedded: Embedded, source: IO[bytes], output: Path | BatchOutput) -> int:
    """Returns the number of lines that failed. The run is forgotten only when its output is safely written."""
    started, output = time.monotonic(), BatchOutput(output) if isinstance(output, Path) else output
    batch = _resume_or_submit(embedded, source)
    with BatchProgress() as progress:
        while batch.status not in ENDED_BATCH:
            time.sleep(0.2)
            if problem := embedded.supervisor.failure or embedded.dispatcher.last_error:
                fail(str(problem))
            with embedded.database.read() as connection:
                batch = batches.by_key(connection, batch.pk)
            progress.show(batch, model_loaded=embedded.supervisor.capacity is not None)
    if not batch.errors:
        with embedded.database.read() as connection:
            output.write(map(output_line, jobs.outputs(connection, batch.pk)))
            print_summary(batch, time.monotonic() - started, jobs.outputs(connection, batch.pk, False), output.path)
    embedded.stop()
    with embedded.database.write() as connection:
        file_ids = batches.forget_scope(connection, embedded.scope)
    for file_id in file_ids:
        embedded.contents.delete(file_id)
    if batch.errors:
        fail(batch.errors[0]["message"])
    return int(batch.failed)


def _resume_or_submit(embedded: Embedded, source: IO[bytes]) -> Record:
    with embedded.database.read() as connection:
        earlier = batches.page(connection, DEFAULT_TENANT, None, 1, embedded.scope)
    if earlier:
        if done := earlier[0].completed + earlier[0].failed:
            typer.echo(f"Resuming: {done:,} of {earlier[0].total:,} requests are done.", err=True)
        return earlier[0]
    source.seek(0)
    file_id = f"file-{embedded.scope}"
    size = embedded.contents.write(file_id, read_parts(source))
    with embedded.database.write() as connection:
        files.add(connection, file_id, None, scope=embedded.scope, filename="input.jsonl", purpose="batch", bytes=size)
        batch = batches.create(connection, embedded.scope, file_id, model_pk=embedded.model_pk)
    embedded.wake()
    return batch
