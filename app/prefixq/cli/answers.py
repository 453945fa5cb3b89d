"""`prefixq answers`"""

import json
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.keys import check_tenant
from prefixq.cli.terminal import print_columns

if TYPE_CHECKING:
    from prefixq.store.database import Database


class Action(StrEnum):
    list = "list"
    clear = "clear"


@with_groups
def answers(
    storage: options.Storage,
    action: Annotated[Action, typer.Argument()] = Action.list,
    tenant: Annotated[str | None, typer.Option("--tenant", help="Only this tenant's. [default: all]")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show how many answers are stored for requests with reuse_answers, or clear them."""
    if tenant is not None:
        check_tenant(tenant)
    with reporting_failures():
        actions = {Action.list: _list, Action.clear: _clear}
        actions[action](storage.open_database(), tenant, as_json)


def _list(database: "Database", tenant: str | None, as_json: bool) -> None:
    from prefixq.store.answers import by_tenant
    from prefixq_engine.machine import format_bytes

    with database.read() as connection:
        amounts = {name: amount for name, amount in by_tenant(connection).items() if tenant in (None, name)}
    if as_json:
        typer.echo(json.dumps([{"tenant": name, **amount._asdict()} for name, amount in amounts.items()]))
    elif amounts:
        cells = [(name, amount.answers, format_bytes(amount.bytes)) for name, amount in amounts.items()]
        print_columns(("tenant", "answers", "size"), cells)
    else:
        typer.echo("No answer is stored.")


def _clear(database: "Database", tenant: str | None, as_json: bool) -> None:
    from prefixq.store.answers import clear
    from prefixq_engine.machine import format_bytes

    cleared = clear(database, tenant)
    summary = f"Removed {cleared.answers:,} answers, {format_bytes(cleared.bytes)}."
    typer.echo(json.dumps(cleared._asdict()) if as_json else summary)
