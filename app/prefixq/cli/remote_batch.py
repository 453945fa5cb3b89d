"""A batch's way through a server: submitted once however often the command is interrupted, awaited, and fetched."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

import typer

from prefixq.cli.batch_output import BatchOutput
from prefixq.cli.failure import fail
from prefixq.cli.report import BatchProgress, print_summary, printable
from prefixq.client import ENDED, Client, ClientError
from prefixq.protocol.objects import Json
from prefixq.store.folder import read_parts, write_atomically

REATTACH = "The batch goes on: run the same command to reattach, or `prefixq cancel` to end it."


class Submission:
    """A note in the data folder, from before the batch is created until the command has done all that it was asked."""

    def __init__(self, client: Client, folder: Path, file: IO[bytes], name: str, fields: Json) -> None:
        """`fields` are those of POST /v1/batches, but for the file."""
        self._client, self._file, self._name, self._fields = client, file, name, fields
        digest = hashlib.sha256(ascii((str(client.url), fields)).encode())
        file.seek(0)
        for part in read_parts(file):
            digest.update(part)
        self._note = folder / "submissions" / f"{digest.hexdigest()[:32]}.json"

    def run(self, output: BatchOutput, *, wait: bool) -> None:
        """Prints the batch's id. After waiting, it exits as `prefixq run` does."""
        batch = self._earlier() or self._create()
        typer.echo(batch["id"])
        if not (wait or output.path):
            self._note.unlink(missing_ok=True)
            return
        batch = follow(self._client, batch)
        if output.path and not never_ran(batch):
            output.write(self._client.results(batch["id"]))
        self._note.unlink(missing_ok=True)
        conclude(self._client, batch, output.path)

    def _earlier(self) -> Json | None:
        with suppress(FileNotFoundError, ValueError):
            try:
                batch = self._post(json.loads(self._note.read_text()))
            except ClientError as error:
                if error.status == 404:  # It has passed the server's retention, or was another tenant's.
                    return None
                raise
            if batch["status"] not in ("cancelling", "cancelled"):
                typer.echo(f"Reattaching to {batch['id']}.", err=True)
                return batch
        return None

    def _create(self) -> Json:
        self._note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note = {"file": self._client.upload(self._file, self._name)["id"], "key": secrets.token_hex(16)}
        write_atomically(self._note, [json.dumps(note).encode()])
        try:
            return self._post(note)
        except ClientError as error:
            if error.status and error.status < 500:
                self._note.unlink()
            raise

    def _post(self, note: Json) -> Json:
        return self._client.create_batch(self._fields | {"input_file_id": note["file"]}, note["key"])


def follow(client: Client, batch: Json) -> Json:
    started = time.monotonic()
    with BatchProgress() as progress:
        while batch["status"] not in ENDED:
            progress.show(batch)
            time.sleep(min(2, 0.1 + (time.monotonic() - started) / 20))
            batch = client.batch(batch["id"])
    return batch


def conclude(client: Client, batch: Json, output: Path | None) -> NoReturn:
    refuse_if_never_run(batch)
    failures = (line for line in client.results(batch["id"]) if line["error"])
    print_summary(batch, batch[f"{batch['status']}_at"] - batch["created_at"], failures, output)
    if batch["request_counts"]["failed"]:
        typer.echo(f"`prefixq retry {batch['id']}` submits those again.", err=True)
    raise typer.Exit(1 if batch["request_counts"]["failed"] else 0)


def never_ran(batch: Json) -> bool:
    """A batch that ends while it is validated has counted none of its lines."""
    return batch["status"] == "failed" or (batch["status"] in ENDED and not batch["request_counts"]["total"])


def refuse_if_never_run(batch: Json) -> None:
    refuse_if_failed(batch)
    if never_ran(batch):
        fail(f"{batch['id']} is {batch['status']}, and no line ran; `prefixq retry {batch['id']}` submits them")


def refuse_if_failed(batch: Json) -> None:
    if batch["status"] == "failed":
        fail(f"{batch['id']} was refused: {' '.join(problems(batch))}")


def problems(batch: Json) -> Iterator[str]:
    for problem in batch["errors"]["data"][:3] if batch["errors"] else ():
        yield printable(f"Line {problem['line']}: " * bool(problem.get("line")) + problem["message"])
