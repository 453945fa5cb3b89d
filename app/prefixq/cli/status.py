"""`prefixq status` and `prefixq cancel`"""

import json
import time
from datetime import timedelta
from typing import Annotated, Any

import typer

from prefixq.cli import options, remote
from prefixq.cli.groups import with_groups

LISTED = 20


@with_groups
def status(
    server: remote.Server,
    storage: options.Storage,
    batch_id: Annotated[str | None, typer.Argument(metavar="[BATCH]", help="[default: list the latest]")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show how far a batch is, when it should end, and the tokens that it has saved."""
    from prefixq.cli.remote_batch import problems
    from prefixq.cli.report import print_table, token_lines

    with server.client() as client:
        batches = [client.batch(batch_id)] if batch_id is not None else client.batches(LISTED)
    if as_json:
        whole = [batch | {"eta_seconds": _seconds_left(batch)} for batch in batches]
        typer.echo(json.dumps(whole if batch_id is None else whole[0]))
    elif batch_id is not None:
        batch, eta = batches[0], _eta(batches[0])
        counts = "{completed:,} of {total:,} requests succeeded, {failed:,} failed".format(**batch["request_counts"])
        head = f"{batch['id']} is {batch['status']}: {counts}.{f' ETA {eta}' if eta else ''}"
        typer.echo("\n".join([head, *token_lines(batch), *problems(batch)]))
    elif batches:
        print_table(
            ["batch", "status", "submitted", "requests", "succeeded", "failed", "tokens saved", "ETA"],
            list(map(_row, batches)),
        )
    else:
        typer.echo("There are no batches.", err=True)


@with_groups
def cancel(batch_id: remote.BatchId, server: remote.Server, storage: options.Storage) -> None:
    """Cancel a batch. Its finished results are kept."""
    with server.client() as client:
        batch = client.cancel(batch_id)
    typer.echo(f"{batch['id']} is {batch['status']}. `prefixq results {batch['id']}` gives what had finished.")


def _row(batch: dict[str, Any]) -> list[object]:
    from prefixq.cli.report import ago

    age, saved = ago(time.time() - batch["created_at"]), batch["usage"]["input_tokens_details"]["cached_tokens"]
    return [batch["id"], batch["status"], age, *batch["request_counts"].values(), saved, _eta(batch)]


def _seconds_left(batch: dict[str, Any]) -> int | None:
    """At the batch's rate so far, in which any wait behind other batches counts."""
    counts = batch["request_counts"]
    if batch["status"] != "in_progress" or not counts["completed"]:
        return None
    left = counts["total"] - counts["completed"] - counts["failed"]
    seconds: float = left * max(0, time.time() - batch["in_progress_at"]) / counts["completed"]
    return round(seconds)


def _eta(batch: dict[str, Any]) -> str:
    if (seconds := _seconds_left(batch)) is None:
        return "unknown" if batch["status"] in ("validating", "in_progress") else ""
    return str(timedelta(seconds=seconds))
