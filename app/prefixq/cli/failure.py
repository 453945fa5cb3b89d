"""How a command that cannot run ends: with one line, and exit status 2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from prefixq.batches.errors import BatchError, InvalidFileError
from prefixq.cli.terminal import print_notice, printable

SOME_LINES_FAILED = 1
COULD_NOT_RUN = 2
INTERRUPTED = 130


def fail(message: str) -> NoReturn:
    """Prints the message and ends the command."""
    print_notice(f"error: {message}")
    raise typer.Exit(COULD_NOT_RUN)


@contextmanager
def reporting_batch_errors() -> Iterator[None]:
    """Ends the command if the block raises a BatchError."""
    try:
        yield
    except BatchError as error:
        if isinstance(error, InvalidFileError):
            print_notice("\n".join(error.details()))
        fail(printable(str(error)))


@contextmanager
def reporting_failures(log_format: str = "text") -> Iterator[None]:
    """Sets up the log, and ends the command if the block fails on its input, its model, the store or a file."""
    from sqlalchemy.exc import OperationalError

    from prefixq.logs import configure_logs
    from prefixq.store.database import StoreError
    from prefixq_engine.errors import ModelError

    configure_logs(as_json=log_format == "json")
    try:
        with reporting_batch_errors():
            yield
    except (ModelError, StoreError) as error:
        fail(str(error))
    except OperationalError as error:
        fail(f"the database failed ({error.orig}); finished results are kept")
    except OSError as error:
        fail(describe_os_error(error))


def describe_os_error(error: OSError) -> str:
    """Returns the file's name and the cause, without the error's number."""
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)
