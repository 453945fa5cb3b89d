"""A batch file's way through the embedded service, from the user's disk and back."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import typer

from prefixq.cli.failure import fail
from prefixq.cli.report import BatchProgress, print_summary
from prefixq.protocol.batch_file import Survey
from prefixq.store import batches, files, jobs
from prefixq.store.columns import Record
from prefixq.store.folder import read_parts, write_atomically
from prefixq.store.models import ModelCard
from prefixq.store.tables import DEFAULT_TENANT, ENDED_BATCH
from prefixq_worker.embedded import Embedded
from prefixq_worker.finalize import as_lines

PROBLEMS_SHOWN = 10


@contextmanager
def checked_input(path: Path) -> Iterator[IO[bytes]]:
    """The input, rewindable even if it is a pipe. A malformed file is refused before any model is fetched."""
    with path.open("rb") as file, tempfile.TemporaryFile() as copy:
        if not file.seekable():
            shutil.copyfileobj(file, copy)
            copy.seek(0)
        source = file if file.seekable() else copy
        if problems := Survey(source, endpoint=None).problems:
            for problem in problems[:PROBLEMS_SHOWN]:
                typer.echo(f"{path}{f', line {problem.line}' if problem.line else ''}: {problem.message}", err=True)
            more = f" (only the first {PROBLEMS_SHOWN} problems are shown)" if len(problems) > PROBLEMS_SHOWN else ""
            fail(f"{path} is not a valid batch file{more}; nothing was run")
        yield source


def check_output(input_file: Path, output: Path) -> None:
    if output.is_dir():
        fail(f"{output} is a folder; give -o a file name")
    if output.is_file() and output.samefile(input_file):
        fail(f"{output} is the input file; give -o another name")
    if not _is_stream(output) and not (
        output.resolve().parent.is_dir() and os.access(output.resolve().parent, os.W_OK)
    ):
        fail(f"cannot write {output}: its folder is missing or read-only")


def run_scope(source: IO[bytes], output: Path, card: ModelCard) -> str:
    """Names a run by what decides its results. Threads or memory may change between attempts; the input may not."""
    source.seek(0)
    destination = output if _is_stream(output) else output.resolve()
    digest = hashlib.sha256(
        ascii((str(destination), card.name, card.fingerprint, card.context_length, card.default_max_tokens)).encode()
    )
    for part in read_parts(source):
        digest.update(part)
    return f"run-{digest.hexdigest()[:32]}"


def run_batch(embedded: Embedded, source: IO[bytes], output: Path) -> int:
    """Returns the number of lines that failed. The run is forgotten only when its output is safely written."""
    started = time.monotonic()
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
            lines = as_lines(jobs.outputs(connection, batch.pk))
            if _is_stream(output):
                with output.open("ab") as stream:
                    stream.writelines(lines)
            else:
                write_atomically(output.resolve(), lines)
            print_summary(batch, time.monotonic() - started, jobs.outputs(connection, batch.pk, False), output)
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


def _is_stream(output: Path) -> bool:
    """Such as /dev/stdout or a named pipe, which must be written to and never replaced."""
    return output.exists() and (not output.is_file() or (output.parts[1:2] == ("dev",) and "shm" not in output.parts))
