"""How a command that cannot run ends: one line, and exit status 2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(2)


@contextmanager
def reporting_failures(log_format: str = "text") -> Iterator[None]:
    from sqlalchemy.exc import OperationalError

    from prefixq.logs import configure_logs
    from prefixq.store.database import StoreError
    from prefixq_engine.errors import ModelError

    configure_logs(as_json=log_format == "json")
    try:
        yield
    except (ModelError, StoreError) as error:
        fail(str(error))
    except OperationalError as error:
        fail(f"the database failed ({error.orig}); finished results are kept")
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
