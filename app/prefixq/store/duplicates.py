"""Identical jobs that may reuse answers. The first one runs, and its duplicates are `held` until it has ended.

They are then queued again, and find its stored answer. A first job that loses its worker keeps its duplicates, since
it is queued again itself. A first job never waits, so no jobs wait for each other.
"""

from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection, case, delete, exists, insert, literal_column, select, update

from prefixq.store.claims import ClaimedJob
from prefixq.store.columns import Record, among
from prefixq.store.schema import OPEN_JOB, first_jobs, jobs

RELEASED_JOBS = 2000
"""One transaction queues so many duplicates at most."""

_WAITING = (jobs.c.status == literal_column("'held'"), jobs.c.first_job_pk.is_not(None))
"""As in the condition of its index."""
_OWN_JOB = jobs.c.pk == first_jobs.c.job_pk
_STATUS = select(jobs.c.status).where(_OWN_JOB).scalar_subquery()
_ENDED = select(first_jobs.c.job_pk, _STATUS.label("status")).where(_STATUS.is_(None) | _STATUS.not_in(OPEN_JOB))
"""The status is null if the job was deleted."""


def lock_first_jobs(connection: Connection, model_pk: int, keys: Collection[bytes]) -> Sequence[Record]:
    """Return the `key`, `job_pk` and `priority` of a model's first jobs with these keys.

    None of them stores its answer or releases its duplicates until this transaction ends.
    """
    priority = select(jobs.c.priority).where(_OWN_JOB, jobs.c.model_pk == model_pk).scalar_subquery()
    query = select(first_jobs, priority.label("priority")).where(first_jobs.c.key.in_(keys))
    locked = connection.execute(query.order_by(first_jobs.c.job_pk).with_for_update(read=True, key_share=True))
    return [first for first in locked if first.priority is not None]


def hold(connection: Connection, keys: Mapping[ClaimedJob, bytes], locked: Sequence[Record]) -> set[int]:
    """Take those of these claimed jobs off their lease that have a first job, and return them. The others run.

    `locked` is from `lock_first_jobs`. No job waits for a less urgent one. Nor does one wait again after a first job
    has run and stored nothing, or such duplicates would run one by one.
    """
    pks = [job.pk for job in keys]
    is_first = exists().where(_OWN_JOB)
    exempt = select(jobs.c.pk).where(among(jobs.c.pk, pks), jobs.c.first_job_pk.is_not(None) | is_first)
    exempt_pks = set(connection.scalars(exempt))
    most_urgent = {row.key: (row.job_pk, row.priority) for row in sorted(locked, key=lambda row: row.priority)}
    new_firsts = []
    first_of = {}
    for job, key in keys.items():
        if job.pk in exempt_pks:
            continue
        first_pk, priority = most_urgent.get(key, (None, job.priority))
        if first_pk is not None and priority >= job.priority:
            first_of[job.pk] = first_pk
        else:
            most_urgent[key] = (job.pk, job.priority)
            new_firsts.append({"job_pk": job.pk, "key": key})
    if new_firsts:  # With RETURNING, SQLAlchemy inserts many rows in each statement.
        connection.execute(insert(first_jobs).returning(first_jobs.c.job_pk), new_firsts)
    if first_of:
        waiting = {"status": "held", "lease_pk": None, "first_job_pk": case(first_of, value=jobs.c.pk)}
        connection.execute(update(jobs).where(among(jobs.c.pk, first_of)).values(waiting))
    return set(first_of)


def any_ended(connection: Connection) -> bool:
    """Return whether `release` has something to do."""
    return connection.execute(_ENDED.limit(1)).first() is not None


def release(connection: Connection, job_pks: Collection[int] | None = None) -> bool:
    """Queue some duplicates of the first jobs that have ended, among these or all. Returns whether more may be due."""
    query = _ENDED if job_pks is None else _ENDED.where(among(first_jobs.c.job_pk, job_pks))
    ended = connection.execute(query.order_by(first_jobs.c.job_pk).limit(RELEASED_JOBS).with_for_update()).all()
    if not ended:
        return False
    ended_pks = [first.job_pk for first in ended]
    waiting = select(jobs.c.pk).where(*_WAITING, among(jobs.c.first_job_pk, ended_pks)).limit(RELEASED_JOBS)
    released = connection.scalars(waiting.with_for_update(skip_locked=True)).all()
    if released:
        # The duplicates of a job that did not get to run may wait again, for the next of them.
        have_run = [first.job_pk for first in ended if first.status in ("completed", "failed")]
        kept_mark = case((among(jobs.c.first_job_pk, have_run), jobs.c.first_job_pk))
        connection.execute(
            update(jobs).where(among(jobs.c.pk, released)).values(status="queued", first_job_pk=kept_mark)
        )
    is_awaited = exists().where(*_WAITING, jobs.c.first_job_pk == first_jobs.c.job_pk)
    connection.execute(delete(first_jobs).where(among(first_jobs.c.job_pk, ended_pks), ~is_awaited))
    return RELEASED_JOBS in (len(ended), len(released))
