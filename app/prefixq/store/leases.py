"""A worker holds its jobs under one lease, which it renews. Results commit only while that lease is current."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Select, case, delete, insert, select, update

from prefixq.protocol.errors import RequestError
from prefixq.store import results
from prefixq.store.columns import Now
from prefixq.store.database import take_turns
from prefixq.store.results import Committed, Result
from prefixq.store.schema import jobs, leases, models

SUSPECT_CRASHES = 2
ALONE_CRASHES = 4
FATAL_CRASHES = 6
"""After one crash a job runs as usual. Then it runs in ever smaller groups, and fails if it crashes twice alone."""
CRASHED = Result.failed(
    RequestError(
        "The worker crashed on this job, twice while running nothing else. The worker's log has the cause.",
        code="worker_crashed",
        status=500,
    )
)


def group_size(crashes: int) -> int:
    return {SUSPECT_CRASHES: 32, SUSPECT_CRASHES + 1: 4}.get(crashes, 1)


def lock_model(connection: Connection, model_pk: int) -> None:
    """Workers of one model claim in turn, which takes milliseconds. Otherwise they would all pick the same range."""
    take_turns(connection, f"claim {model_pk}")


def take(connection: Connection, model_pk: int, seconds: float, worker: str = "") -> int:
    query = insert(leases).values(model_pk=model_pk, worker=worker, expires_at=Now() + seconds)
    return int(connection.execute(query.returning(leases.c.pk)).scalar_one())


def renew(connection: Connection, pk: int, seconds: float) -> bool:
    query = update(leases).where(leases.c.pk == pk, leases.c.expires_at > Now()).values(expires_at=Now() + seconds)
    return bool(connection.execute(query).rowcount)


def hold(connection: Connection, pk: int) -> bool:
    """Whether the lease is current. If so, nobody can revoke it before this transaction ends."""
    query = select(leases.c.pk).where(leases.c.pk == pk, leases.c.expires_at > Now())
    return connection.scalar(query.with_for_update(read=True, key_share=True)) is not None


def commit(connection: Connection, pk: int, outcomes: Mapping[int, Result]) -> Committed:
    return results.commit(connection, outcomes if hold(connection, pk) else {}, pk)


def held_jobs(connection: Connection, pk: int) -> set[int]:
    """A claimed job that is no longer among these was cancelled, or given to another worker."""
    return set(connection.scalars(select(jobs.c.pk).where(jobs.c.lease_pk == pk)))


def of_scope(connection: Connection, scope: str) -> Sequence[int]:
    return connection.scalars(_in_scope(scope)).all()


def expired(connection: Connection, scope: str) -> Sequence[int]:
    return connection.scalars(_in_scope(scope).where(leases.c.expires_at <= Now())).all()


def give_back(connection: Connection, pk: int, job_pks: Collection[int], **values: Any) -> None:
    query = update(jobs).where(jobs.c.lease_pk == pk, jobs.c.pk.in_(job_pks))
    connection.execute(query.values(status="queued", lease_pk=None, **values))


def revoke(connection: Connection, pk: int, *, crashed: bool) -> None:
    """End a lease and queue its jobs again. Only a crash counts against them."""
    model_pk = connection.scalar(select(leases.c.model_pk).where(leases.c.pk == pk).with_for_update())
    held = connection.execute(select(jobs.c.pk, jobs.c.crashes).where(jobs.c.lease_pk == pk)).all()
    if not crashed:
        give_back(connection, pk, [job.pk for job in held])
    elif len(held) != 1:
        crashes = case((jobs.c.crashes < ALONE_CRASHES, jobs.c.crashes + 1), else_=jobs.c.crashes)
        give_back(connection, pk, [job.pk for job in held], crashes=crashes)
    elif held[0].crashes + 1 < FATAL_CRASHES:  # With no others, there are no groups to try.
        give_back(connection, pk, [held[0].pk], crashes=max(held[0].crashes + 1, ALONE_CRASHES * bool(held[0].crashes)))
    else:
        results.commit(connection, {held[0].pk: CRASHED})
    if crashed and model_pk is not None:
        results.add_to_total(connection, model_pk, "lost_leases", 1)
    connection.execute(delete(leases).where(leases.c.pk == pk))


def _in_scope(scope: str) -> Select[int]:
    return select(leases.c.pk).join_from(leases, models).where(models.c.scope == scope)
