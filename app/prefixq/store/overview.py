"""The state of the whole service, for operators, metrics and limits."""

from collections.abc import Sequence

from sqlalchemy import Connection, case, exists, func, select, update

from prefixq.store.columns import Now, Record
from prefixq.store.models import SERVICE
from prefixq.store.schema import (
    OPEN_BATCH,
    QUEUED,
    RECEIVED,
    batches,
    files,
    installation,
    jobs,
    leases,
    models,
    totals,
)

_LIVE = leases.c.expires_at > Now()


def served_models(connection: Connection) -> Sequence[Record]:
    """Return every model that was ever served, with its totals."""
    query = select(models.c.name, models.c.fingerprint, models.c.current, totals).join_from(models, totals)
    return connection.execute(query.where(models.c.scope == SERVICE).order_by(models.c.name, models.c.pk)).all()


def workers(connection: Connection) -> Sequence[Record]:
    """Return each live worker's model, name and number of jobs."""
    held = select(func.count()).where(jobs.c.lease_pk == leases.c.pk).scalar_subquery()
    query = select(leases.c.model_pk, leases.c.worker, held.label("jobs")).where(_LIVE)
    return connection.execute(query.order_by(leases.c.worker)).all()


def models_of_workers(connection: Connection) -> Sequence[int]:
    """Return the key of each live worker's model."""
    return connection.scalars(select(leases.c.model_pk).where(_LIVE)).all()


def open_jobs(connection: Connection) -> Sequence[Record]:
    """Return the number of open jobs and the age of the oldest, by model and status."""
    columns = (jobs.c.model_pk, jobs.c.status)
    query = select(*columns, func.count().label("jobs"), (Now() - func.min(jobs.c.created_at)).label("age"))
    return connection.execute(query.where(jobs.c.finished_at.is_(None)).group_by(*columns)).all()


def open_batches(connection: Connection) -> Sequence[Record]:
    """Return, by model, the lines that are not jobs yet, and the seconds until the first completion window ends."""
    unprepared = func.sum(batches.c.total - batches.c.prepared).label("unprepared")
    query = select(batches.c.model_pk, unprepared, (func.min(batches.c.expires_at) - Now()).label("deadline"))
    return connection.execute(query.where(batches.c.status == "in_progress").group_by(batches.c.model_pk)).all()


def longest_unprepared(connection: Connection) -> float:
    """Return the longest time, in seconds, that any batch or job has been waiting for the dispatcher."""
    since = func.coalesce(batches.c.cancelling_at, batches.c.finalizing_at, batches.c.created_at)
    due = (batches.c.status != "in_progress") | (batches.c.prepared < batches.c.total)
    of_batches = select(Now() - func.min(since)).where(
        batches.c.status.in_(OPEN_BATCH), batches.c.scope == SERVICE, due
    )
    of_jobs = select(Now() - func.min(jobs.c.created_at)).where(RECEIVED)
    return max(float(connection.scalar(query) or 0) for query in (of_batches, of_jobs))


def idle_workers(connection: Connection) -> Sequence[Record]:
    """Return each model that has queued jobs, with the number of its workers that hold none."""
    queued = exists().where(QUEUED, jobs.c.model_pk == leases.c.model_pk)
    holds_jobs = exists().where(jobs.c.lease_pk == leases.c.pk)
    query = select(leases.c.model_pk, func.count()).where(_LIVE, ~holds_jobs, queued)
    return connection.execute(query.group_by(leases.c.model_pk)).all()


def backlog_of(connection: Connection, tenant: str) -> int:
    """Count a tenant's open jobs. A batch that is not yet validated counts with its file's lines."""
    left = case(
        (batches.c.status == "validating", files.c.lines),
        else_=batches.c.total - batches.c.completed - batches.c.failed,
    )
    in_batches = select(func.sum(left)).join_from(batches, files, files.c.id == batches.c.input_file_id)
    in_batches = in_batches.where(
        batches.c.status.in_(OPEN_BATCH), batches.c.scope == SERVICE, batches.c.tenant == tenant
    )
    alone = select(func.count()).where(jobs.c.batch_pk.is_(None), jobs.c.finished_at.is_(None), jobs.c.tenant == tenant)
    return int(connection.scalar(in_batches) or 0) + int(connection.scalar(alone) or 0)


def open_batches_of(connection: Connection, tenant: str) -> int:
    own = (batches.c.scope == SERVICE, batches.c.tenant == tenant)
    return connection.execute(select(func.count()).where(batches.c.status.in_(OPEN_BATCH), *own)).scalar_one()


def note_sweep(connection: Connection) -> None:
    connection.execute(update(installation).values(swept_at=Now()))


def since_sweep(connection: Connection) -> float | None:
    """Return the seconds since a dispatcher last swept, or None if none ever has."""
    return connection.scalar(select(Now() - installation.c.swept_at))
