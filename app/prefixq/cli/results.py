"""`prefixq results`"""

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
    table: Annotated[Path | None, typer.Option("--table", help="The table, to write it back with answers.")] = None,
    wait: remote.Wait = False,
) -> None:
    """Fetch a batch's results in input order, failures too. While it runs, these are the results so far."""
    from prefixq.batches.earlier_table import open_layout
    from prefixq.batches.options import read_options
    from prefixq.batches.output import Layout
    from prefixq.batches.questions import Questionnaire
    from prefixq.batches.remote import outcome_of, require_results, wait_for
    from prefixq.batches.tables.destination import STANDARD_STREAM
    from prefixq.cli.report import ProgressBar, exit_with_summary, status_line, usage_lines

    for name, value in rows.given().items():
        if value and not table and name != "answer_column":
            fail(f"--{name.replace('_', '-')} needs --table")
    with server.client() as client, ExitStack() as open_files:
        batch = client.batch(batch_id)
        layout = Layout(questionnaire=Questionnaire(answer_column=rows.answer_column))
        if table:
            reading = read_options(rows.given())
            opening = open_layout(client, batch, table, reading, rows.id_column, rows.answer_column, print_notice)
            layout = open_files.enter_context(opening)
        deliver = remote.writer(layout, output or STANDARD_STREAM, table)
        if wait:
            with ProgressBar() as bar:
                batch = wait_for(client, batch, bar.show)
        require_results(batch)
        deliver(client.results(batch_id))
        if wait:
            exit_with_summary(outcome_of(client, batch), output, can_retry=True)
    print_notice("\n".join([status_line(batch), *usage_lines(batch)]))
