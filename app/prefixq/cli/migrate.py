"""`prefixq migrate`"""

import typer

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures
from prefixq.cli.groups import with_groups


@with_groups
def migrate(storage: options.Storage) -> None:
    """Create the database's tables, or bring them up to date. Stop all other processes first."""
    with reporting_failures():
        storage.open_database(migrate=True)
    typer.echo("The schema is up to date.")
