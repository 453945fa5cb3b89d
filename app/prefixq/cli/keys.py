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
from prefixq.cli.terminal import print_columns, print_notice
from prefixq.times import ago

if TYPE_CHECKING:
    from prefixq.store.columns import Record

UNKNOWN_ID = "there is no key with that id; `prefixq keys list` shows them"


class Action(StrEnum):
    list = "list"
    create = "create"
    revoke = "revoke"
    cap = "cap"


@with_groups
def keys(
    storage: options.Storage,
    action: Annotated[Action, typer.Argument()] = Action.list,
    key_id: Annotated[str, typer.Argument(metavar="[ID]", help="The key to revoke or cap.", show_default=False)] = "",
    tenant: Annotated[str, typer.Option("--tenant", help="Whose the new key is.")] = "default",
    as_json: options.AsJson = False,
    max_priority: Annotated[
        int | None,
        typer.Option(
            "--max-priority",
            help="For create and cap: the highest priority of the key's requests, blocking ones too. [default: any]",
            min=-100,
            max=100,
            show_default=False,
        ),
    ] = None,
) -> None:
    """List, create, cap or revoke API keys. Once one exists, every request needs one.

    A tenant sees only its own jobs, files and cached prefixes. What was sent without a key is the tenant "default"'s.
    """
    from prefixq.store import keys as stored

    if key_id and action not in (Action.revoke, Action.cap):
        fail(f"only revoke and cap take an id; to name a tenant, write --tenant {key_id}")
    if max_priority is not None and action not in (Action.create, Action.cap):
        fail("only create and cap take --max-priority")
    check_tenant(tenant)
    with reporting_failures(), storage.open_database().write() as connection:
        created = stored.create(connection, tenant, max_priority) if action == Action.create else None
        if action == Action.revoke and not stored.revoke(connection, key_id):
            fail(UNKNOWN_ID)
        if action == Action.cap and not stored.cap(connection, key_id, max_priority):
            fail(UNKNOWN_ID)
        rows = stored.listed(connection)
    if created:
        new_id, secret = created
        print_notice(f"Created {new_id} for {tenant}. Only its hash is kept, so save it now.")
        typer.echo(json.dumps({"id": new_id, "tenant": tenant, "key": secret}) if as_json else secret)
    else:
        _print_keys(rows, as_json)


def check_tenant(name: str) -> None:
    """Ends the command unless a tenant can have this name."""
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        fail("a tenant's name is 1 to 64 letters, digits, dots, dashes or underscores")


def _print_keys(rows: "Sequence[Record]", as_json: bool) -> None:
    if as_json:
        listed = [
            {"id": row.id, "tenant": row.tenant, "created_at": int(row.created_at), "max_priority": row.max_priority}
            for row in rows
        ]
        typer.echo(json.dumps(listed))
    elif rows:
        cells = [(row.id, row.tenant, ago(row.now - row.created_at), _cap(row.max_priority)) for row in rows]
        print_columns(("id", "tenant", "created", "max priority"), cells)
    else:
        typer.echo("There is no key. An API on loopback, or with --allow-unauthenticated, is open to all.")


def _cap(max_priority: int | None) -> str:
    return "any" if max_priority is None else str(max_priority)
