"""A worker holds its jobs under one lease, which it renews. Results commit only while that lease is current."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Select, String, bindparam, case, cast, delete, func, insert, select, update

from prefixq.protocol.errors import RequestError
from prefixq.store import results
from prefixq.store.columns import Now, Record
from prefixq.store.database import advisory_lock
from prefixq.store.results import Committed, Result
from prefixq.store.schema import jobs, leases, models

SUSPECT_CRASHES = 2
"""After so many crashes a job is a suspect, and runs in ever smaller groups."""
ALONE_CRASHES = 4
"""After so many it runs alone."""
FATAL_CRASHES = 6
"""At so many it fails."""
CRASHED = Result.failed(
    RequestError(
        "The worker crashed on this job, twice while running nothing else. The worker's log has the cause.",
        code="worker_crashed",
        status=500,
    )
)

# One row for all jobs: SQLite's driver hands the GIL over at every row, and this runs beside the engine's thread.
_HELD_JOBS = select(func.aggregate_strings(cast(jobs.c.pk, String), " ")).where(jobs.c.lease_pk == bindparam("lease"))
_HOLD = (
    select(leases.c.pk)
    .where(leases.c.pk == bindparam("lease"), leases.c.expires_at > Now())
    .with_for_update(read=True, key_share=True)
)


def group_size(crashes: int) -> int:
    """Return how many suspects with so many crashes may run together."""
    return {SUSPECT_CRASHES: 32, SUSPECT_CRASHES + 1: 4}.get(crashes, 1)


def lock_model(connection: Connection, model_pk: int) -> None:
    """Let one of a model's workers claim at a time. Otherwise they would all pick the same jobs."""
    advisory_lock(connection, f"claim {model_pk}")


def take(connection: Connection, model_pk: int, seconds: float, worker: str = "") -> int:
    """Add a lease that expires in so many seconds. Returns its key, which no lease has had before."""
    query = insert(leases).values(model_pk=model_pk, worker=worker, expires_at=Now() + seconds)
    return int(connection.execute(query.returning(leases.c.pk)).scalar_one())


def renew(connection: Connection, pk: int, seconds: float) -> bool:
    """Return False if the lease has expired or ended. It then stays so."""
    query = update(leases).where(leases.c.pk == pk, leases.c.expires_at > Now()).values(expires_at=Now() + seconds)
    return bool(connection.execute(query).rowcount)


def hold(connection: Connection, pk: int) -> bool:
    """Return whether the lease is current. If so, nobody can revoke it before this transaction ends."""
    return connection.scalar(_HOLD, {"lease": pk}) is not None


def commit(connection: Connection, pk: int, by_job_pk: Mapping[int, Result]) -> Committed:
    """End those of these jobs that the lease holds, and none if it has expired."""
    if not hold(connection, pk):
        return Committed(job_pks=[], ended_a_batch=False)
    return results.commit(connection, by_job_pk, pk)


def held_jobs(connection: Connection, pk: int) -> set[int]:
    """Return the jobs that are under the lease now. Any other that it claimed has ended or was queued again."""
    listed = connection.scalar(_HELD_JOBS, {"lease": pk}) or ""
    return set(map(int, listed.split()))


def of_scope(connection: Connection, scope: str) -> Sequence[int]:
    return connection.scalars(_in_scope(scope)).all()


def expired(connection: Connection, scope: str) -> Sequence[int]:
    return connection.scalars(_in_scope(scope).where(leases.c.expires_at <= Now())).all()


def give_back(connection: Connection, pk: int, job_pks: Collection[int], **values: Any) -> None:
    """Queue those of these jobs again that the lease holds, and set their columns to `values`."""
    query = update(jobs).where(jobs.c.lease_pk == pk, jobs.c.pk.in_(job_pks))
    connection.execute(query.values(status="queued", lease_pk=None, **values))


def revoke(connection: Connection, pk: int, *, crashed: bool, blamed: Collection[int] | None = None) -> None:
    """End a lease, if it still exists, and queue its jobs again.

    A crash counts against the `blamed` jobs, or against all of them if it is not known which the engine had.
    """
    model_pk = connection.scalar(select(leases.c.model_pk).where(leases.c.pk == pk).with_for_update())
    if model_pk is None:
        return
    held = connection.execute(select(jobs.c.pk, jobs.c.crashes).where(jobs.c.lease_pk == pk)).all()
    if crashed:
        _count_crash(connection, pk, [job for job in held if blamed is None or job.pk in blamed])
    give_back(connection, pk, [job.pk for job in held])
    if crashed:
        results.add_to_total(connection, model_pk, "lost_leases", 1)
    connection.execute(delete(leases).where(leases.c.pk == pk))


def _count_crash(connection: Connection, pk: int, blamed: Sequence[Record]) -> None:
    """Queue these jobs again with one more crash. Only crashes that a job had alone can fail it."""
    if len(blamed) != 1:
        crashes = case((jobs.c.crashes < ALONE_CRASHES, jobs.c.crashes + 1), else_=jobs.c.crashes)
        give_back(connection, pk, [job.pk for job in blamed], crashes=crashes)
        return
    job = blamed[0]
    if job.crashes == 0:
        give_back(connection, pk, [job.pk], crashes=1)
    elif job.crashes + 1 < FATAL_CRASHES:  # It was alone already, so there are no groups left to try.
        give_back(connection, pk, [job.pk], crashes=max(job.crashes + 1, ALONE_CRASHES))
    else:
        results.commit(connection, {job.pk: CRASHED})


def _in_scope(scope: str) -> Select[int]:
    return select(leases.c.pk).join_from(leases, models).where(models.c.scope == scope)
