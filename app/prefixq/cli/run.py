"""`prefixq run`"""

import signal
from pathlib import Path
from typing import Annotated

import typer

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures
from prefixq.cli.groups import with_groups


@with_groups
def run(
    input_file: options.BatchFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="Gets a line per request, in input order.")],
    model: options.Model,
    storage: options.Storage,
    working: options.Working,
) -> None:
    """Run a batch file. The model serves every line. After an interruption, the same command resumes.

    Exit status 0: all lines succeeded. 1: some failed. 2: the batch could not run.
    """
    from prefixq.cli.local_batch import check_output, checked_input, run_batch, run_scope
    from prefixq_worker.embedded import Embedded

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with reporting_failures(), checked_input(input_file) as source:
            check_output(input_file, output)
            settings, contents = working.settings(storage), options.Files().open(storage)
            path, card = working.describe(model)
            database, scope = storage.open_database(migrate=True), run_scope(source, output, card)
            with Embedded(database, contents, storage.folder, scope, path, card, settings) as embedded:
                failed = run_batch(embedded, source, output)
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished results are kept: run the same command to resume.", err=True)
        raise typer.Exit(130) from None
    raise typer.Exit(1 if failed else 0)
