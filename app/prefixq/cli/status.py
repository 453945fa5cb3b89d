"""`prefixq status` and `prefixq cancel`"""

import json
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefixq.cli import options, remote
from prefixq.cli.groups import with_groups
from prefixq.cli.terminal import columns, print_notice, printable
from prefixq.times import ago, seconds_left

if TYPE_CHECKING:
    from prefixq.client import Client

Batch = dict[str, Any]

BATCHES_LISTED = 20
HEADINGS = (
    "batch",
    "status",
    "submitted",
    "requests",
    "succeeded",
    "failed",
    "tokens saved",
    "ETA",
    "file",
    "metadata",
)
CHARACTERS_LISTED = 40
WATCH_SECONDS = 2


@with_groups
def status(
    server: remote.Server,
    storage: options.Storage,
    batch_id: Annotated[str | None, typer.Argument(metavar="[BATCH]", help="[default: list the latest]")] = None,
    as_json: options.AsJson = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it up to date, until the batch has ended or you press Ctrl-C.")
    ] = False,
) -> None:
    """Show how far a batch is, when it should end, and the tokens that it has saved."""

    def describe(batches: list[Batch]) -> str:
        if batch_id is None:
            return json.dumps([_with_eta(batch) for batch in batches]) if as_json else _listing(batches)
        return json.dumps(_with_eta(batches[0])) if as_json else _details(batches[0])

    with server.client() as client:
        if watch:
            _watch(client, batch_id, describe, in_place=sys.stdout.isatty() and not as_json)
        elif (batches := _fetch(client, batch_id)) or as_json:
            typer.echo(describe(batches))
        else:
            print_notice(describe(batches))


@with_groups
def cancel(batch_id: remote.BatchId, server: remote.Server, storage: options.Storage) -> None:
    """Cancel a batch. Its finished results are kept."""
    with server.client() as client:
        batch = client.cancel(batch_id)
    typer.echo(f"{batch['id']} is {batch['status']}. `prefixq results {batch['id']}` gives what had finished.")


def _fetch(client: "Client", batch_id: str | None) -> list[Batch]:
    return client.batches(BATCHES_LISTED) if batch_id is None else [client.batch(batch_id)]


def _watch(client: "Client", batch_id: str | None, describe: Callable[[list[Batch]], str], *, in_place: bool) -> None:
    """Redraws the terminal, or else prints each change. Returns when the named batch has ended."""
    from prefixq.client import ENDED

    printed = None
    while True:
        batches = _fetch(client, batch_id)
        if in_place:
            _redraw(describe(batches))
        elif batches != printed:
            typer.echo(describe(batches))
            printed = batches
        if batch_id is not None and batches[0]["status"] in ENDED:
            return
        time.sleep(WATCH_SECONDS)


def _redraw(text: str) -> None:
    """Clears the terminal, and prints as much of the text's beginning as it has room for."""
    from rich.console import Console
    from rich.text import Text

    console = Console()
    console.clear()
    for row in Text(text).wrap(console, console.width)[: console.height - 1]:
        typer.echo(row.plain)


def _details(batch: Batch) -> str:
    from prefixq.batches.remote import refusal_reasons
    from prefixq.cli.report import status_line, usage_lines

    headline = status_line(batch)
    eta = _eta(batch)
    if eta:
        headline += f" ETA {eta}"
    labels = {"File": _filename(batch), "Metadata": _metadata(batch)}
    about = [f"{label}: {text}" for label, text in labels.items() if text]
    return "\n".join(map(printable, [headline, *usage_lines(batch), *about, *refusal_reasons(batch)]))


def _listing(batches: list[Batch]) -> str:
    if not batches:
        return "There are no batches."
    lines = columns(HEADINGS, [_row(batch) for batch in batches])
    prompt = sum(batch["usage"]["input_tokens"] for batch in batches)
    cached = sum(_cached_tokens(batch) for batch in batches)
    if prompt:
        lines.append(f"{cached / prompt:.1%} of their {prompt:,} prompt tokens were cached.")
    return "\n".join(lines)


def _row(batch: Batch) -> list[object]:
    counts = batch["request_counts"]
    return [
        batch["id"],
        batch["status"],
        ago(time.time() - batch["created_at"]),
        counts["total"],
        counts["completed"],
        counts["failed"],
        _cached_tokens(batch),
        _eta(batch),
        _shortened(_filename(batch)),
        _shortened(_metadata(batch)),
    ]


def _cached_tokens(batch: Batch) -> int:
    return int(batch["usage"]["input_tokens_details"]["cached_tokens"])


def _filename(batch: Batch) -> str:
    return batch.get("input_filename") or ""  # A server of 0.1 does not say.


def _metadata(batch: Batch) -> str:
    return " ".join(f"{name}={value}" for name, value in (batch["metadata"] or {}).items())


def _shortened(text: str) -> str:
    return text if len(text) <= CHARACTERS_LISTED else f"{text[: CHARACTERS_LISTED - 3]}..."


def _with_eta(batch: Batch) -> Batch:
    return batch | {"eta_seconds": seconds_left(batch, time.time())}


def _eta(batch: Batch) -> str:
    seconds = seconds_left(batch, time.time())
    if seconds is not None:
        return str(timedelta(seconds=seconds))
    return "unknown" if batch["status"] in ("validating", "in_progress") else ""
