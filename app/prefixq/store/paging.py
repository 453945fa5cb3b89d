"""Pages of rows, bounded in number and in bytes."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, func, literal, select

from prefixq.protocol.errors import RequestError, quoted
from prefixq.store.columns import JsonText, Record, has_id

PAGE_BYTES = 4 << 20
"""Of the rows' JSON columns, which hold all of users' text."""


class Page(list[Record]):
    """Rows, and whether more follow them. A page that `has_more` is never empty."""

    def __init__(self, rows: Iterable[Record], *, has_more: bool) -> None:
        super().__init__(rows)
        self.has_more = has_more


def first_rows(
    connection: Connection,
    table: Table,
    query: Select[*tuple[Any, ...]],
    limit: int,
    other_bytes: ColumnElement[int] | int = 0,
) -> Page:
    """Return the query's first rows: at most `limit`, and within `PAGE_BYTES` unless one alone is larger.

    Their sizes are read first, so the text of the other rows never leaves the database. A row's size is that of its
    JSON columns, plus `other_bytes`.
    """
    sizes = query.with_only_columns(table.c.pk, _text_bytes(connection, query) + other_bytes).limit(limit + 1)
    pks: list[int] = []
    total = 0
    has_more = False
    with connection.execute(sizes) as candidates:
        for pk, size in candidates:
            total += size
            has_more = len(pks) == limit or (bool(pks) and total > PAGE_BYTES)
            if has_more:
                break
            pks.append(pk)
    if not pks:
        return Page([], has_more=False)
    rows = connection.execute(query.where(table.c.pk.in_(pks)).limit(len(pks))).all()
    if not rows:  # They were deleted between the two queries.
        return first_rows(connection, table, query, limit, other_bytes)
    return Page(rows, has_more=has_more)


def read_page(
    connection: Connection,
    table: Table,
    query: Select[*tuple[Any, ...]],
    tenant: str,
    after: str | None,
    limit: int,
    newest_first: bool = True,
) -> Page:
    """Return the `first_rows` of a tenant behind the id `after`, as in OpenAI's lists.

    Raises RequestError if `after` is none of the tenant's ids.
    """
    query = query.where(table.c.tenant == tenant)
    if after is not None:
        cursor = connection.scalar(select(table.c.pk).where(has_id(table.c.id, after), table.c.tenant == tenant))
        if cursor is None:
            raise RequestError(f"'after' is {quoted(after)}, which is no id from this list.", param="after")
        query = query.where(table.c.pk < cursor if newest_first else table.c.pk > cursor)
    order = table.c.pk.desc() if newest_first else table.c.pk
    return first_rows(connection, table, query.order_by(order), limit)


def _text_bytes(connection: Connection, query: Select[*tuple[Any, ...]]) -> ColumnElement[int]:
    """Return the size of a row's JSON columns. They are ASCII, and Postgres knows their bytes without reading them."""
    length = func.octet_length if connection.dialect.name == "postgresql" else func.length
    texts = [column for column in query.selected_columns if isinstance(column.type, JsonText)]
    size: ColumnElement[int] = literal(0)
    for column in texts:
        size += func.coalesce(length(column), 0)
    return size
