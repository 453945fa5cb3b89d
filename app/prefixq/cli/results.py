"""`prefixq results`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from prefixq.cli import options, remote
from prefixq.cli.failure import fail
from prefixq.cli.groups import with_groups
from prefixq.cli.table_options import Rows


@with_groups
def results(
    batch_id: remote.BatchId,
    server: remote.Server,
    rows: Rows,
    storage: options.Storage,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help=f"{options.OUTPUT} [default: standard output]")
    ] = None,
    table: Annotated[Path | None, typer.Option("--table", help="The submitted table, to write it back.")] = None,
    wait: remote.Wait = False,
) -> None:
    """Fetch a batch's results in input order, failures too. While it runs, these are the results so far."""
    from prefixq.cli.batch_input import reporting_table_errors, rewindable
    from prefixq.cli.batch_output import AnswersAlone, BatchOutput, check_output
    from prefixq.cli.remote_batch import conclude, follow, refuse_if_never_run
    from prefixq.cli.report import token_lines
    from prefixq.tables.reading import read_table

    if (rows.id_column or rows.encoding) and not table:
        fail(f"{'--id-column' if rows.id_column else '--encoding'} needs --table")
    with server.client() as client, ExitStack() as stack:
        if output:
            check_output(table, output)
        target: BatchOutput = AnswersAlone(output, rows=rows)
        if table:
            stack.enter_context(reporting_table_errors(table))
            read = read_table(
                stack.enter_context(rewindable(table, snapshot=True)), [rows.id_column or ""], rows.encoding
            )
            target = BatchOutput(output, read, Rows(rows.id_column, rows.answer_column or "answer"))
        batch = follow(client, client.batch(batch_id)) if wait else client.batch(batch_id)
        refuse_if_never_run(batch)
        target.write(client.results(batch_id))
        if wait:
            conclude(client, batch, output)
    counts = "{completed:,} of {total:,} requests succeeded, {failed:,} failed".format(**batch["request_counts"])
    typer.echo("\n".join([f"{batch['id']} is {batch['status']}: {counts}.", *token_lines(batch)]), err=True)
