"""The batches and single jobs that wait for a dispatcher.

Each query probes an index once for each tenant or row that it returns, however much is waiting.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, bindparam, func, literal_column, or_, select, text

from prefixq.store.columns import Now, Record
from prefixq.store.schema import DUE_BATCH, ENDING_BATCH, RECEIVED, batches, jobs, models

_ABOVE_ALL_PRIORITIES = 2**31 - 1


class Waiting:
    """The rows of a table that meet the condition of an index on `priority DESC, tenant`."""

    def __init__(self, table: Table, *conditions: Any) -> None:
        priority = table.c.priority
        tenant = table.c.tenant
        below = select(priority, tenant).where(*conditions, priority < bindparam("level"))
        first = below.order_by(priority.desc(), tenant).limit(1).subquery()
        found = select(first).cte("found", recursive=True)
        following = select(tenant).where(*conditions, priority == found.c.priority, tenant > found.c.tenant)
        next_tenant = following.order_by(tenant).limit(1).correlate(found).scalar_subquery()
        found = found.union_all(select(found.c.priority, next_tenant).where(found.c.tenant.is_not(None)))
        self._tenants = select(found).where(found.c.tenant.is_not(None))

    def by_priority(self, connection: Connection, scope: str) -> Iterator[tuple[int, list[str]]]:
        """Yield each priority at which something waits, from the highest down, with the tenants that wait there."""
        level = _ABOVE_ALL_PRIORITIES
        while rows := connection.execute(self._tenants, {"own_scope": scope, "level": level}).all():
            level = rows[0].priority
            yield level, [row.tenant for row in rows]


def _oldest_of_tenant(table: Table, query: Select[*tuple[Any, ...]]) -> Select[*tuple[Any, ...]]:
    # As a range, so that the order can only come from the partial index, and not from the primary key's.
    of_tenant = table.c.tenant.between(bindparam("name"), bindparam("name"))
    return query.where(table.c.priority == bindparam("level"), of_tenant).order_by(table.c.tenant, table.c.pk)


_IN_SCOPE = batches.c.scope == bindparam("own_scope")
_BATCH_STATE = select(
    *batches.c["pk", "tenant", "priority", "crashes"], literal_column(ENDING_BATCH).label("is_ending")
)
_UNHELD = _BATCH_STATE.where(_IN_SCOPE, batches.c.dispatcher_pk.is_(None), batches.c.retry_at <= Now())
_ENDING = _oldest_of_tenant(batches, _UNHELD.where(text(ENDING_BATCH))).limit(1)
_STARTING = _oldest_of_tenant(batches, _UNHELD.where(text(DUE_BATCH), text(f"NOT ({ENDING_BATCH})"))).limit(1)
_HELD = _BATCH_STATE.add_columns(literal_column(DUE_BATCH).label("is_due")).where(
    batches.c.dispatcher_pk == bindparam("holder")
)

_BODY_BYTES: ColumnElement[int] = func.coalesce(jobs.c.body_bytes, func.length(jobs.c.body), 0)
_RECEIVED_JOBS = _oldest_of_tenant(
    jobs,
    select(jobs.c.pk, jobs.c.id, jobs.c.crashes, _BODY_BYTES.label("size")).where(
        RECEIVED,
        select(models.c.scope).where(models.c.pk == jobs.c.model_pk).scalar_subquery() == bindparam("own_scope"),
        or_(jobs.c.dispatcher_pk.is_(None), jobs.c.dispatcher_pk == bindparam("holder")),
        jobs.c.pk.not_in(bindparam("excluded", expanding=True)),
        bindparam("most_bytes") >= _BODY_BYTES,
    ),
).limit(bindparam("limit"))

BATCHES = Waiting(batches, text(DUE_BATCH), _IN_SCOPE)
JOBS = Waiting(jobs, RECEIVED)


def next_batch(connection: Connection, scope: str, priority: int, tenant: str, *, ending: bool) -> Record | None:
    """Return the tenant's oldest batch that nobody holds, of those that are to be ended or of those to be started."""
    parameters = {"own_scope": scope, "level": priority, "name": tenant}
    return connection.execute(_ENDING if ending else _STARTING, parameters).first()


def held_batches(connection: Connection, dispatcher_pk: int) -> list[Record]:
    """Return the `pk`, `tenant`, `priority`, `crashes` and `is_ending` of each due batch that a dispatcher holds."""
    return [batch for batch in connection.execute(_HELD, {"holder": dispatcher_pk}) if batch.is_due]


def next_jobs(
    connection: Connection,
    scope: str,
    priority: int,
    tenant: str,
    *,
    dispatcher_pk: int,
    excluded: Collection[int],
    most_bytes: int,
    limit: int,
) -> Sequence[Record]:
    """Return the tenant's oldest received jobs that no other dispatcher holds, and that have at most `most_bytes` each.

    Each has its `pk`, `id`, `crashes` and `size`. No body is read.
    """
    place = {"own_scope": scope, "level": priority, "name": tenant}
    bounds = {"holder": dispatcher_pk, "excluded": list(excluded), "most_bytes": most_bytes, "limit": limit}
    return connection.execute(_RECEIVED_JOBS, place | bounds).all()


def any_job(connection: Connection) -> bool:
    return connection.scalar(select(jobs.c.pk).where(RECEIVED).limit(1)) is not None
