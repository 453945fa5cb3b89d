"""Ended batches whose webhook is still to be delivered. The statement that ends a batch also makes its webhook due."""

from sqlalchemy import Connection, case, func, select, update

from prefixq.store.columns import STATEMENT_TIME, Now, Record
from prefixq.store.models import SERVICE
from prefixq.store.schema import ENDED_AT, batches, installation

DUE_AT_END = case((batches.c.scope == SERVICE, select(Now()).where(installation.c.has_webhook).scalar_subquery()))
"""The `webhook_due_at` of a batch that ends now. It is null if no webhook was ever set up."""


def enable(connection: Connection) -> None:
    """From now on, a batch that ends gets a webhook, also while no dispatcher has an address for it."""
    connection.execute(update(installation).values(has_webhook=True))


def next_due(connection: Connection) -> Record | None:
    """Return the batch whose webhook has been due for longest."""
    query = select(*batches.c["pk", "id", "status", "webhook_attempts"], ENDED_AT.label("ended_at"))
    query = query.where(batches.c.webhook_due_at <= STATEMENT_TIME)
    return connection.execute(query.order_by(batches.c.webhook_due_at).limit(1)).first()


def start_attempt(connection: Connection, due: Record, seconds: float) -> bool:
    """Count an attempt, and keep others from trying for so long. Returns False if another has just started one."""
    unchanged = (batches.c.webhook_attempts == due.webhook_attempts, batches.c.webhook_due_at.is_not(None))
    query = update(batches).where(batches.c.pk == due.pk, *unchanged)
    query = query.values(webhook_attempts=due.webhook_attempts + 1, webhook_due_at=Now() + seconds)
    return bool(connection.execute(query).rowcount)


def put_off(connection: Connection, batch_pk: int, seconds: float) -> None:
    query = update(batches).where(batches.c.pk == batch_pk, batches.c.webhook_due_at.is_not(None))
    connection.execute(query.values(webhook_due_at=Now() + seconds))


def mark_delivered(connection: Connection, batch_pk: int) -> None:
    connection.execute(update(batches).where(batches.c.pk == batch_pk).values(webhook_due_at=None))


def undelivered(connection: Connection) -> int:
    return connection.execute(select(func.count()).where(batches.c.webhook_due_at.is_not(None))).scalar_one()
