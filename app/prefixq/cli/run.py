"""`prefixq run`"""

import signal
from pathlib import Path
from typing import Annotated

import typer

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures


def run(
    input_file: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="An OpenAI batch file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Gets a line per request, in input order.")],
    model: Annotated[str, options.option("--model", f"{options.MODEL_SPELLINGS} It serves every line.")],
    data_dir: options.DataDir = None,
    database_url: options.DatabaseUrl = None,
    lease_seconds: options.LeaseSeconds = options.DEFAULT_LEASE_SECONDS,
    device: options.Device = options.DeviceName.auto,
    dtype: options.Dtype = options.DtypeName.auto,
    threads: options.Threads = None,
    context_length: options.ContextLength = None,
    cache_memory: options.CacheMemory = None,
    no_cache: options.NoCache = False,
    default_max_tokens: options.DefaultMaxTokens = options.DEFAULT_MAX_TOKENS,
) -> None:
    """Run a batch file. After an interruption, the same command resumes.

    Exit status 0: all lines succeeded. 1: some failed. 2: the batch could not run.
    """
    from prefixq.cli.local_batch import check_output, checked_input, run_batch, run_scope
    from prefixq_worker.embedded import Embedded
    from prefixq_worker.model_card import describe

    settings = options.embedded_settings(data_dir, database_url, lease_seconds, threads, cache_memory, no_cache)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with reporting_failures(), checked_input(input_file) as source:
            check_output(input_file, output)
            path, card = describe(model, None, context_length, default_max_tokens)
            with Embedded(settings, run_scope(source, output, card), path, card) as embedded:
                failed = run_batch(embedded, source, output)
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished results are kept: run the same command to resume.", err=True)
        raise typer.Exit(130) from None
    raise typer.Exit(1 if failed else 0)
