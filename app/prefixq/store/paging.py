"""OpenAI's cursor paging: `after` is the id of the last object seen."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Select, Table, select

from prefixq.protocol.errors import RequestError, quoted
from prefixq.store.columns import Record, has_id


def read_page(
    connection: Connection,
    table: Table,
    query: Select[*tuple[Any, ...]],
    tenant: str,
    after: str | None,
    limit: int,
    newest_first: bool = True,
) -> Sequence[Record]:
    """Return up to `limit` + 1 of a tenant's rows. The extra one shows that there are more.

    Raises RequestError if `after` is none of the tenant's ids.
    """
    query = query.where(table.c.tenant == tenant)
    if after is not None:
        cursor = connection.scalar(select(table.c.pk).where(has_id(table.c.id, after), table.c.tenant == tenant))
        if cursor is None:
            raise RequestError(f"'after' is {quoted(after)}, which is no id from this list.", param="after")
        query = query.where(table.c.pk < cursor if newest_first else table.c.pk > cursor)
    order = table.c.pk.desc() if newest_first else table.c.pk
    return connection.execute(query.order_by(order).limit(limit + 1)).all()
