"""`prefixq submit` and `prefixq retry`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefixq.cli import options, remote
from prefixq.cli.groups import with_groups
from prefixq.cli.table_options import Changes, TableOptions
from prefixq.cli.terminal import print_notice

if TYPE_CHECKING:
    from prefixq.batches.progress import Deliver
    from prefixq.batches.remote import Submission

REATTACH = "The batch goes on: run the same command to reattach, or `prefixq cancel` to end it."
WINDOW = "Lines that are not done after so long expire. Such as 90m, 24h or 7d."


@with_groups
def submit(
    input_file: options.BatchFile,
    server: remote.Server,
    table: TableOptions,
    storage: options.Storage,
    output: remote.Output = None,
    wait: remote.Wait = False,
    model: Annotated[
        str | None, typer.Option("--model", help="The served model's name, for every line. [default: the lines']")
    ] = None,
    window: Annotated[str, typer.Option("--completion-window", help=WINDOW)] = "24h",
) -> None:
    """Send a batch file or a table to a server, and print the batch's id.

    After an interruption, the same command reattaches. With --wait, the exit status is that of `run`.
    """
    from prefixq.batches import remote as remote_batches
    from prefixq.batches.input import open_input
    from prefixq.batches.options import input_options
    from prefixq.batches.output import Layout

    with (
        server.client(when_interrupted=REATTACH) as client,
        open_input(input_file, input_options(table.given(), model), print_notice) as source,
    ):
        deliver = remote.writer(Layout.of(source), output, input_file) if output else None
        submission = remote_batches.submit(
            client, source, storage.folder, completion_window=window, on_notice=print_notice
        )
        _follow(submission, output, deliver, wait=wait, rows_not_run=source.rows_not_run)


@with_groups
def retry(
    batch_id: remote.BatchId,
    server: remote.Server,
    changes: Changes,
    storage: options.Storage,
    output: remote.Output = None,
    wait: remote.Wait = False,
    window: Annotated[str, typer.Option("--completion-window", help=WINDOW)] = "24h",
) -> None:
    """Submit an ended batch's failed, expired and cancelled lines as a new batch, and print its id."""
    from prefixq.batches import remote as remote_batches
    from prefixq.batches.options import request_changes
    from prefixq.batches.output import Layout

    with server.client(when_interrupted=REATTACH) as client:
        deliver = remote.writer(Layout(), output) if output else None
        submission = remote_batches.retry(
            client,
            batch_id,
            storage.folder,
            changes=request_changes(changes.given()),
            completion_window=window,
            on_notice=print_notice,
        )
        if submission:
            _follow(submission, output, deliver, wait=wait)


def _follow(
    submission: "Submission", output: Path | None, deliver: "Deliver | None", *, wait: bool, rows_not_run: int = 0
) -> None:
    """Prints the batch's id. If asked to wait or given an output, it then ends the command as `run` does."""
    from prefixq.batches.tables.destination import STANDARD_STREAM
    from prefixq.cli.report import ProgressBar, exit_with_summary

    typer.echo(submission.batch["id"], err=output == STANDARD_STREAM)
    if not wait and not output:
        submission.detach()
        return
    with ProgressBar() as bar:
        outcome = submission.finish(deliver, bar.show)
    exit_with_summary(outcome, output, can_retry=True, rows_not_run=rows_not_run)
