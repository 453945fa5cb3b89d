"""`prefixq status` and `prefixq cancel`"""

import json
import time
from datetime import timedelta
from typing import Annotated, Any

import typer

from prefixq.cli import options, remote
from prefixq.cli.groups import with_groups
from prefixq.cli.terminal import ago, print_columns, print_notice, printable

BATCHES_LISTED = 20
HEADINGS = ("batch", "status", "submitted", "requests", "succeeded", "failed", "tokens saved", "ETA")


@with_groups
def status(
    server: remote.Server,
    storage: options.Storage,
    batch_id: Annotated[str | None, typer.Argument(metavar="[BATCH]", help="[default: list the latest]")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show how far a batch is, when it should end, and the tokens that it has saved."""
    with server.client() as client:
        if batch_id is None:
            _print_batches(client.batches(BATCHES_LISTED), as_json)
        else:
            _print_batch(client.batch(batch_id), as_json)


@with_groups
def cancel(batch_id: remote.BatchId, server: remote.Server, storage: options.Storage) -> None:
    """Cancel a batch. Its finished results are kept."""
    with server.client() as client:
        batch = client.cancel(batch_id)
    typer.echo(f"{batch['id']} is {batch['status']}. `prefixq results {batch['id']}` gives what had finished.")


def _print_batch(batch: dict[str, Any], as_json: bool) -> None:
    from prefixq.batches.remote import refusal_reasons
    from prefixq.cli.report import status_line, usage_lines

    if as_json:
        typer.echo(json.dumps(_with_eta(batch)))
        return
    headline = status_line(batch)
    eta = _eta(batch)
    if eta:
        headline += f" ETA {eta}"
    reasons = [printable(reason) for reason in refusal_reasons(batch)]
    typer.echo("\n".join([headline, *usage_lines(batch), *reasons]))


def _print_batches(batches: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps([_with_eta(batch) for batch in batches]))
    elif batches:
        print_columns(HEADINGS, [_row(batch) for batch in batches])
    else:
        print_notice("There are no batches.")


def _row(batch: dict[str, Any]) -> list[object]:
    counts = batch["request_counts"]
    return [
        batch["id"],
        batch["status"],
        ago(time.time() - batch["created_at"]),
        counts["total"],
        counts["completed"],
        counts["failed"],
        batch["usage"]["input_tokens_details"]["cached_tokens"],
        _eta(batch),
    ]


def _with_eta(batch: dict[str, Any]) -> dict[str, Any]:
    return batch | {"eta_seconds": _seconds_left(batch)}


def _seconds_left(batch: dict[str, Any]) -> int | None:
    """Estimates from the batch's rate so far, which includes any wait behind other batches. None if it has no rate."""
    counts = batch["request_counts"]
    if batch["status"] != "in_progress" or not counts["completed"]:
        return None
    remaining = counts["total"] - counts["completed"] - counts["failed"]
    elapsed = max(0, time.time() - batch["in_progress_at"])
    seconds: float = remaining * elapsed / counts["completed"]
    return round(seconds)


def _eta(batch: dict[str, Any]) -> str:
    seconds = _seconds_left(batch)
    if seconds is not None:
        return str(timedelta(seconds=seconds))
    return "unknown" if batch["status"] in ("validating", "in_progress") else ""
