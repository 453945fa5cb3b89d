"""`prefixq run`"""

import signal
from pathlib import Path
from typing import Annotated

import typer

from prefixq.cli import options
from prefixq.cli.failure import INTERRUPTED, reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.table_options import TableOptions
from prefixq.cli.terminal import print_notice
from prefixq_worker.embedded.process import WorkerProcess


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
    worker = WorkerProcess()  # It imports torch while this process imports the rest and reads the input.

    from prefixq.batches.input import open_input
    from prefixq.batches.local import run_batch
    from prefixq.batches.options import input_options
    from prefixq.batches.output import Layout
    from prefixq.batches.tables.destination import Destination
    from prefixq.cli.report import ProgressBar, exit_with_summary

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with worker, reporting_failures():
            # The input and the output are checked first, since fetching the model may take long.
            destination = Destination(output)
            destination.check(input_file)
            with open_input(input_file, input_options(table.given()), print_notice) as source:
                Layout.of(source).check(destination)
                setup = working.local_setup(model, storage)
                with ProgressBar() as bar:
                    outcome = run_batch(
                        source, destination, setup, on_progress=bar.show, on_notice=bar.notice, started_ahead=worker
                    )
            destination.remove_partial(input_file)
    except KeyboardInterrupt:
        print_notice("Interrupted. Finished results are kept: run the same command to resume.")
        raise typer.Exit(INTERRUPTED) from None
    exit_with_summary(outcome, output, can_retry=False, rows_not_run=source.rows_not_run)
