"""A worker holds its jobs under one lease, which it renews. Results commit only while that lease is current."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, Select, delete, insert, select, update

from prefixq.protocol.errors import RequestError
from prefixq.store import results
from prefixq.store.columns import Now
from prefixq.store.results import Committed, Result
from prefixq.store.tables import jobs, leases, models

SUSPECT_CRASHES = 2
"""A job that was in so many crashes runs alone, so that the next crash can only be its own."""
FATAL_CRASHES = 4
CRASHED = Result.failed(
    RequestError(
        "The worker crashed on this job, twice while running nothing else. The worker's log has the cause.",
        code="worker_crashed",
        status=500,
    )
)


def take(connection: Connection, model_pk: int, seconds: float) -> int:
    query = insert(leases).values(model_pk=model_pk, expires_at=Now() + seconds)
    return int(connection.execute(query.returning(leases.c.pk)).scalar_one())


def renew(connection: Connection, pk: int, seconds: float) -> bool:
    query = update(leases).where(leases.c.pk == pk, leases.c.expires_at > Now()).values(expires_at=Now() + seconds)
    return bool(connection.execute(query).rowcount)


def hold(connection: Connection, pk: int) -> bool:
    """Whether the lease is current. If so, nobody can revoke it before this transaction ends."""
    query = select(leases.c.pk).where(leases.c.pk == pk, leases.c.expires_at > Now())
    return connection.scalar(query.with_for_update(read=True, key_share=True)) is not None


def commit(connection: Connection, pk: int, outcomes: Mapping[int, Result]) -> Committed:
    return results.commit(connection, outcomes if hold(connection, pk) else {}, jobs.c.lease_pk == pk)


def held_jobs(connection: Connection, pk: int) -> set[int]:
    """A claimed job that is no longer among these was cancelled, or given to another worker."""
    return set(connection.scalars(select(jobs.c.pk).where(jobs.c.lease_pk == pk)))


def of_scope(connection: Connection, scope: str) -> Sequence[int]:
    return connection.scalars(_in_scope(scope)).all()


def expired(connection: Connection, scope: str) -> Sequence[int]:
    return connection.scalars(_in_scope(scope).where(leases.c.expires_at <= Now())).all()


def revoke(connection: Connection, pk: int, *, crashed: bool) -> None:
    """End a lease and queue its jobs again. Only a crash counts against them."""
    connection.execute(select(leases.c.pk).where(leases.c.pk == pk).with_for_update())
    held = jobs.c.lease_pk == pk
    if crashed:
        hopeless = connection.scalars(select(jobs.c.pk).where(held, jobs.c.crashes + 1 >= FATAL_CRASHES))
        results.commit(connection, dict.fromkeys(hopeless, CRASHED))
    connection.execute(
        update(jobs).where(held).values(status="queued", lease_pk=None, crashes=jobs.c.crashes + int(crashed))
    )
    connection.execute(delete(leases).where(leases.c.pk == pk))


def _in_scope(scope: str) -> Select[int]:
    return select(leases.c.pk).join_from(leases, models).where(models.c.scope == scope)
