"""`prefixq submit` and `prefixq retry`"""

import tempfile
from typing import Annotated

import typer

from prefixq.cli import options, remote
from prefixq.cli.failure import fail
from prefixq.cli.groups import with_groups
from prefixq.cli.table_options import Changes, TableOptions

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
    from prefixq.cli.batch_input import batch_input
    from prefixq.cli.batch_output import BatchOutput, check_output
    from prefixq.cli.remote_batch import REATTACH, Submission

    with server.client(when_interrupted=REATTACH) as client, batch_input(input_file, table, model) as given:
        if output:
            check_output(input_file, output)
        fields = {"endpoint": given.survey.endpoint, "completion_window": window}
        submission = Submission(client, storage.folder, given.file, input_file.name, fields)
        submission.run(BatchOutput(output, given.table, table, table.limit), wait=wait)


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
    from prefixq.cli.batch_input import write_lines
    from prefixq.cli.batch_output import AnswersAlone, check_output
    from prefixq.cli.remote_batch import REATTACH, Submission, never_ran, refuse_if_failed
    from prefixq.cli.report import printable
    from prefixq.client import ENDED
    from prefixq.protocol.batch_file import Line, Survey, read_lines

    with (
        server.client(when_interrupted=REATTACH) as client,
        tempfile.TemporaryFile() as original,
        tempfile.TemporaryFile() as again,
    ):
        if output:
            check_output(None, output)
        fields, batch = changes.fields(), client.batch(batch_id)
        refuse_if_failed(batch)
        if batch["status"] not in ENDED:
            fail(f"{batch['id']} is {batch['status']}; wait until it has ended, or cancel it")
        if not (batch["request_counts"]["failed"] or never_ran(batch)):
            typer.echo(f"No line of {batch['id']} failed.", err=True)
            return
        client.download(batch["input_file_id"], original)
        if (survey := Survey(original, endpoint=None)).problems:
            fail(f"the file of {batch['id']} is not a valid batch file: {printable(survey.problems[0].message)}")
        done = {line["custom_id"] for line in client.results(batch_id) if not line["error"]}
        original.seek(0)
        lines = (line for line in read_lines(original, None) if isinstance(line, Line) and line.custom_id not in done)
        write_lines(again, lines, changes, fields)
        typer.echo(f"Submitting {survey.total - len(done):,} of {survey.total:,} lines again.", err=True)
        metadata = dict(list((batch["metadata"] or {}).items())[:15]) | {"retry_of": batch["id"]}
        wanted = {"endpoint": batch["endpoint"], "completion_window": window, "metadata": metadata}
        Submission(client, storage.folder, again, f"{batch['id']}_retry.jsonl", wanted).run(
            AnswersAlone(output), wait=wait
        )
