"""`prefixq run`"""

import signal
from pathlib import Path
from typing import Annotated

import typer

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures


@options.with_groups
def run(
    storage: options.Storage,
    compute: options.Compute,
    lengths: options.Lengths,
    checkpointing: options.Checkpointing,
    input_file: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="An OpenAI batch file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Gets a line per request, in input order.")],
    model: Annotated[str, options.option("--model", f"{options.MODEL_SPELLINGS} It serves every line.")],
    lease_seconds: options.LeaseSeconds = options.DEFAULT_LEASE_SECONDS,
) -> None:
    """Run a batch file. After an interruption, the same command resumes.

    Exit status 0: all lines succeeded. 1: some failed. 2: the batch could not run.
    """
    from prefixq.cli.local_batch import check_output, checked_input, run_batch, run_scope
    from prefixq_worker.embedded import Embedded, EmbeddedSettings
    from prefixq_worker.model_card import describe

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with reporting_failures(), checked_input(input_file) as source:
            check_output(input_file, output)
            settings = EmbeddedSettings(
                storage.folder, storage.database_url, lease_seconds, compute.settings(), checkpointing.settings(storage)
            )
            path, card = describe(model, None, lengths.context_length, lengths.default_max_tokens)
            with Embedded(settings, run_scope(source, output, card), path, card) as embedded:
                failed = run_batch(embedded, source, output)
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished results are kept: run the same command to resume.", err=True)
        raise typer.Exit(130) from None
    raise typer.Exit(1 if failed else 0)
