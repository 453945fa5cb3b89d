"""`prefixq pull`"""

from typing import Annotated

import typer

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures


def pull(model: Annotated[str, typer.Argument(help=options.MODEL_SPELLINGS)]) -> None:
    """Download and convert a model ahead of time, check it, and print the path of its GGUF file."""
    from prefixq_worker.inference.model_info import describe

    with reporting_failures():
        path, _ = describe(model, None, None, options.DEFAULT_MAX_TOKENS)
    typer.echo(path)
