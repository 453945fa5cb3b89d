"""`prefixq keys`"""

import json
import re
from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from prefixq.cli import options
from prefixq.cli.failure import fail, reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.terminal import ago, print_columns, print_notice

if TYPE_CHECKING:
    from prefixq.store.columns import Record


class Action(StrEnum):
    list = "list"
    create = "create"
    revoke = "revoke"


@with_groups
def keys(
    storage: options.Storage,
    action: Annotated[Action, typer.Argument()] = Action.list,
    key_id: Annotated[str, typer.Argument(metavar="[ID]", help="The key to revoke.", show_default=False)] = "",
    tenant: Annotated[str, typer.Option("--tenant", help="Whose the new key is.")] = "default",
    as_json: options.AsJson = False,
) -> None:
    """List, create or revoke API keys. Once one exists, every request needs one.

    A tenant sees only its own jobs, files and cached prefixes. What was sent without a key is the tenant "default"'s.
    """
    from prefixq.store import keys as stored

    if key_id and action != Action.revoke:
        fail(f"only revoke takes an id; to name a tenant, write --tenant {key_id}")
    if not re.fullmatch(r"[\w.-]{1,64}", tenant, re.ASCII):
        fail("a tenant's name is 1 to 64 letters, digits, dots, dashes or underscores")
    with reporting_failures(), storage.open_database().write() as connection:
        created = stored.create(connection, tenant) if action == Action.create else None
        if action == Action.revoke and not stored.revoke(connection, key_id):
            fail("there is no key with that id; `prefixq keys list` shows them")
        rows = stored.listed(connection)
    if created:
        new_id, secret = created
        print_notice(f"Created {new_id} for {tenant}. Only its hash is kept, so save it now.")
        typer.echo(json.dumps({"id": new_id, "tenant": tenant, "key": secret}) if as_json else secret)
    else:
        _print_keys(rows, as_json)


def _print_keys(rows: "Sequence[Record]", as_json: bool) -> None:
    if as_json:
        listed = [{"id": row.id, "tenant": row.tenant, "created_at": int(row.created_at)} for row in rows]
        typer.echo(json.dumps(listed))
    elif rows:
        cells = [(row.id, row.tenant, ago(row.now - row.created_at)) for row in rows]
        print_columns(("id", "tenant", "created"), cells)
    else:
        typer.echo("There is no key. An API on loopback, or with --allow-unauthenticated, is open to all.")
