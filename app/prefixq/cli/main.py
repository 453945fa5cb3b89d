"""The `prefixq` command. Commands import what they need when they run, so that `--help` answers at once."""

import atexit
import gc
import os
from importlib.metadata import version
from typing import Annotated

import typer

from prefixq.cli.answers import answers
from prefixq.cli.api import api
from prefixq.cli.bench import bench
from prefixq.cli.checkpoints import checkpoints
from prefixq.cli.dispatcher import dispatcher
from prefixq.cli.keys import keys
from prefixq.cli.migrate import migrate
from prefixq.cli.plan import plan
from prefixq.cli.pull import pull
from prefixq.cli.repeated_options import SingleValueCommand
from prefixq.cli.results import results
from prefixq.cli.run import run
from prefixq.cli.serve import serve
from prefixq.cli.status import cancel, status
from prefixq.cli.submit import retry, submit
from prefixq.cli.worker import worker
from prefixq.cli.workers import workers

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
STANDALONE_COMMANDS = (run, serve, plan, bench, pull)
CLIENT_COMMANDS = (submit, status, results, cancel, retry)
SERVICE_COMMANDS = (migrate, api, dispatcher, worker, workers, keys, checkpoints, answers)
BATCH_COMMANDS = (run, plan, submit, results, retry)
"""These refuse an option with two values. In the others the last one counts, so that it can override a wrapper's."""
for command in (*STANDALONE_COMMANDS, *CLIENT_COMMANDS, *SERVICE_COMMANDS):
    app.command(cls=SingleValueCommand if command in BATCH_COMMANDS else None)(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"prefixq {version('prefixq')}")
        raise typer.Exit


@app.callback()
def prefixq(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Batch inference for GGUF models that computes each shared prompt prefix once."""


def main() -> None:
    """Runs the command that `sys.argv` names, and exits with its status."""
    # By default OpenMP's threads spin for milliseconds, and steps crawl whenever another process takes a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # As it exits, Python would search all modules' objects for garbage, which takes tenths of a second.
    atexit.register(gc.freeze)
    app(prog_name="prefixq")
