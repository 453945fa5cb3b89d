"""`prefixq run`"""

import signal
from pathlib import Path
from typing import Annotated

import typer

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.table_options import TableOptions


@with_groups
def run(
    input_file: options.BatchFile,
    output: Annotated[Path, typer.Option("--output", "-o", help=options.OUTPUT)],
    model: options.Model,
    table: TableOptions,
    storage: options.Storage,
    working: options.Working,
) -> None:
    """Run a batch file or a table. The model serves every line. After an interruption, the same command resumes.

    Exit status 0: all lines succeeded. 1: some failed. 2: the batch could not run.
    """
    from prefixq.cli.batch_input import batch_input
    from prefixq.cli.batch_output import BatchOutput, check_output
    from prefixq.cli.local_batch import run_batch, run_scope
    from prefixq_worker.embedded.service import Embedded

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with reporting_failures(), batch_input(input_file, table) as given:
            check_output(input_file, output)
            settings, contents = working.settings(storage), options.Files().open(storage)
            path, card = working.describe(model)
            database, scope = storage.open_database(migrate=True), run_scope(given.file, output, card)
            with Embedded(database, contents, storage.folder, scope, path, card, settings) as embedded:
                failed = run_batch(embedded, given.file, BatchOutput(output, given.table, table, table.limit))
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished results are kept: run the same command to resume.", err=True)
        raise typer.Exit(130) from None
    raise typer.Exit(1 if failed else 0)
