"""`prefixq results`"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from prefixq.cli import options, remote
from prefixq.cli.failure import fail
from prefixq.cli.groups import with_groups
from prefixq.cli.table_options import Rows
from prefixq.cli.terminal import print_notice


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
    from prefixq.batches.input import open_table
    from prefixq.batches.output import DEFAULT_ANSWER_COLUMN, OutputFormat, check_output
    from prefixq.batches.remote import outcome_of, require_results, wait_for
    from prefixq.cli.report import ProgressBar, exit_with_summary, status_line, usage_lines

    if rows.id_column and not table:
        fail("--id-column needs --table")
    if rows.encoding and not table:
        fail("--encoding needs --table")
    with server.client() as client, ExitStack() as open_files:
        if output:
            check_output(output, table)
        output_format = OutputFormat(answer_column=rows.answer_column, ids_as_table=True)
        if table:
            output_format = OutputFormat(
                table=open_files.enter_context(open_table(table, [rows.id_column], rows.encoding)),
                id_column=rows.id_column,
                answer_column=rows.answer_column or DEFAULT_ANSWER_COLUMN,
            )

        batch = client.batch(batch_id)
        if wait:
            with ProgressBar() as bar:
                batch = wait_for(client, batch, bar.show)
        require_results(batch)

        if output:
            output_format.write(output, client.results(batch_id))
        else:
            sys.stdout.buffer.writelines(output_format.encode(client.results(batch_id)))
            sys.stdout.flush()
        if wait:
            exit_with_summary(outcome_of(client, batch), output, can_retry=True)
    print_notice("\n".join([status_line(batch), *usage_lines(batch)]))
