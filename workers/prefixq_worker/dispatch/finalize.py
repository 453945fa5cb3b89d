"""The finalize task: write the result files of a batch whose jobs have all ended."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from prefixq.logs import event
from prefixq.protocol.json_text import to_json
from prefixq.protocol.objects import output_line
from prefixq.protocol.requests import Options
from prefixq.store import batches, files, jobs
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import Folder
from prefixq.store.models import SERVICE
from prefixq_engine.analysis.optimum import optimum_tokens


def finalize(database: Database, contents: Folder, batch: Record) -> None:
    """Safe to repeat after a kill: the files get the same ids and contents again."""
    with database.write() as connection:
        batches.move(connection, batch.pk, "in_progress", "finalizing")
        batch = batches.by_key(connection, batch.pk)
    if batch.status not in ("finalizing", "cancelling"):  # Another dispatcher was faster.
        return
    outcome: dict[str, Any] = {}
    sizes = {}
    with database.read() as connection:
        stored = ((Options(**options), tokens) for options, tokens in jobs.completed_prompts(connection, batch.pk))
        outcome["optimum_tokens"] = optimum_tokens(
            (options.salt(batch.tenant), np.frombuffer(tokens, "<i4")[span])
            for options, tokens in stored
            for span in options.prompt_spans()
        )
        expired = jobs.any_expired(connection, batch.pk) or batch.errors
        for kind, count in (("output", batch.completed), ("error", batch.failed)):
            if count and batch.scope == SERVICE:  # `prefixq run` writes its one file itself.
                file_id = outcome[f"{kind}_file_id"] = f"file-{batch.id.removeprefix('batch_')}-{kind}"
                sizes[kind] = contents.write(file_id, as_lines(jobs.outputs(connection, batch.pk, kind == "output")))
    status = "cancelled" if batch.status == "cancelling" else "expired" if expired else "completed"
    with database.write() as connection:
        if batches.move(connection, batch.pk, batch.status, status, **outcome):
            batches.drop_chunks(connection, batch.pk)
            for kind, size in sizes.items():
                file_id, name = outcome[f"{kind}_file_id"], f"{batch.id}_{kind}.jsonl"
                row = {"scope": batch.scope, "tenant": batch.tenant, "filename": name, "bytes": size}
                files.add(connection, file_id, batch.output_lifetime, purpose="batch_output", **row)
    event("batch ended", batch=batch.id, status=status, completed=batch.completed, failed=batch.failed)


def as_lines(outputs: Iterable[Record]) -> Iterator[bytes]:
    return (f"{to_json(output_line(job))}\n".encode() for job in outputs)
