"""The finalize task: write the result files of a batch whose jobs have all ended."""

from collections.abc import Iterable, Iterator

import numpy as np
from sqlalchemy import Connection

from prefixq.logs import event
from prefixq.protocol.json_text import to_json
from prefixq.protocol.objects import output_line
from prefixq.protocol.requests import Options
from prefixq.store import batches, files, jobs, prompts
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq.store.models import SERVICE
from prefixq_engine.analysis.optimum import optimum_tokens
from prefixq_engine.tokens import Tokens


def finalize(database: Database, contents: Folder, batch: Record) -> None:
    """Write the result files and end the batch. Safe to repeat after a kill: the files get the same ids again."""
    with database.write() as connection:
        batches.move(connection, batch.pk, "in_progress", "finalizing")
        batch = batches.by_key(connection, batch.pk)
    if batch.status not in ("finalizing", "cancelling"):  # Another dispatcher was faster.
        return
    with database.read() as connection:
        optimum = optimum_tokens(_salted_prompts(connection, batch))
        status = _final_status(connection, batch)
        sizes = _write_files(connection, contents, batch)

    file_ids = {f"{kind}_file_id": _file_id(batch, kind) for kind in sizes}
    with database.write() as connection:
        if batches.move(connection, batch.pk, batch.status, status, optimum_tokens=optimum, **file_ids):
            batches.drop_chunks(connection, batch.pk)
            for kind, size in sizes.items():
                _add_file_row(connection, batch, kind, size)
    event("batch ended", batch=batch.id, status=status, completed=batch.completed, failed=batch.failed)


def _salted_prompts(connection: Connection, batch: Record) -> Iterator[tuple[str | None, Tokens]]:
    for stored_options, packed in jobs.completed_prompts(connection, batch.pk):
        options = Options(**stored_options)
        tokens = np.frombuffer(packed, prompts.DTYPE)
        for span in options.prompt_spans():
            yield options.salt(batch.tenant), tokens[span]


def _final_status(connection: Connection, batch: Record) -> str:
    if batch.status == "cancelling":
        return "cancelled"
    # A batch that ran has errors only if it expired while its input file was gone.
    if batch.errors or jobs.any_expired(connection, batch.pk):
        return "expired"
    return "completed"


def _write_files(connection: Connection, contents: Folder, batch: Record) -> dict[str, int]:
    """Write the "output" file and the "error" file, each if it has any lines. Returns their sizes by kind."""
    if batch.scope != SERVICE:  # `prefixq run` writes its one file itself.
        return {}
    sizes = {}
    for kind, line_count in (("output", batch.completed), ("error", batch.failed)):
        if line_count:
            outputs = jobs.outputs(connection, batch.pk, completed=kind == "output")
            sizes[kind] = contents.write(_file_id(batch, kind), _json_lines(outputs))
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


def _json_lines(outputs: Iterable[Record]) -> Iterator[bytes]:
    return (f"{to_json(output_line(job))}\n".encode() for job in outputs)
