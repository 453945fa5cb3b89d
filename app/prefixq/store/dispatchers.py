"""A dispatcher holds the batches and single jobs that it works on under a lease. If it dies, they count a crash."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, Table, bindparam, delete, insert, or_, select, text, update

from prefixq.protocol.errors import RequestError
from prefixq.store import results
from prefixq.store.batches import close_without_files, give_up_unread
from prefixq.store.columns import Now, Record
from prefixq.store.results import Result
from prefixq.store.schema import DUE_BATCH, RECEIVED, batches, dispatchers, jobs

log = logging.getLogger(__name__)

SUSPECT_CRASHES = 2
"""After so many crashes a batch or job is a suspect, and a dispatcher does nothing else while it works on it."""
FATAL_CRASHES = 4
"""At so many it fails: a job always, and a batch if the last two were in the same slice, as its own fault would be."""
MOST_CRASHES = 12
"""At so many a batch fails wherever they were."""
CRASH_CODE = "dispatcher_crashed"
CRASH_CAUSE = "The dispatcher crashed on {}, twice while doing nothing else. Its log and its memory limit may show why."

_LOCK = (
    select(dispatchers.c.pk).where(dispatchers.c.pk == bindparam("holder")).with_for_update(read=True, key_share=True)
)
_HOLD_BATCH = (
    update(batches)
    .where(batches.c.pk == bindparam("batch_pk"), text(DUE_BATCH), batches.c.retry_at <= Now())
    .where(or_(batches.c.dispatcher_pk.is_(None), batches.c.dispatcher_pk == bindparam("holder")))
    .values(dispatcher_pk=bindparam("holder"))
)


def take(connection: Connection, scope: str, seconds: float) -> int:
    """Add a lease that expires in so many seconds. Returns its key, which no lease has had before."""
    query = insert(dispatchers).values(scope=scope, expires_at=Now() + seconds)
    return int(connection.execute(query.returning(dispatchers.c.pk)).scalar_one())


def renew(connection: Connection, pk: int, seconds: float) -> bool:
    """Return False if the lease was revoked. One that has only expired goes on, so an outage costs nothing."""
    query = update(dispatchers).where(dispatchers.c.pk == pk).values(expires_at=Now() + seconds)
    return bool(connection.execute(query).rowcount)


def of_scope(connection: Connection, scope: str) -> Sequence[int]:
    return connection.scalars(select(dispatchers.c.pk).where(dispatchers.c.scope == scope)).all()


def expired(connection: Connection, scope: str) -> Sequence[int]:
    query = select(dispatchers.c.pk).where(dispatchers.c.scope == scope, dispatchers.c.expires_at <= Now())
    return connection.scalars(query).all()


def name_suspect(connection: Connection, pk: int, suspect_id: str | None, slice_number: int | None) -> None:
    """Note the slice of a batch or job that the dispatcher now works on alone, or with None that it no longer does."""
    query = update(dispatchers).where(dispatchers.c.pk == pk)
    connection.execute(query.values(suspect_id=suspect_id, suspect_slice=slice_number))


def lock(connection: Connection, pk: int) -> bool:
    """Return whether the lease still exists. If so, nobody can revoke it before this transaction ends."""
    return connection.scalar(_LOCK, {"holder": pk}) is not None


def hold_batch(connection: Connection, pk: int, batch_pk: int) -> bool:
    """Put a batch under the lease, which must be locked. Returns False if it is not due, or another holds it."""
    return bool(connection.execute(_HOLD_BATCH, {"holder": pk, "batch_pk": batch_pk}).rowcount)


def hold_jobs(connection: Connection, pk: int, job_pks: Collection[int]) -> list[int]:
    """Put received jobs under the lease, which must be locked. Returns those that no other holds."""
    query = select(jobs.c.pk, jobs.c.status, jobs.c.dispatcher_pk).where(jobs.c.pk.in_(job_pks))
    locked = connection.execute(query.with_for_update(skip_locked=True)).all()
    free = [job.pk for job in locked if job.status == "received" and job.dispatcher_pk in (None, pk)]
    connection.execute(update(jobs).where(jobs.c.pk.in_(free)).values(dispatcher_pk=pk))
    return free


def release_batch(connection: Connection, pk: int, batch_pk: int) -> None:
    """Let go of a batch that is through its present stage. That clears it of its crashes."""
    _release(connection, batches, pk, [batch_pk], crashes=0)


def put_off_batch(connection: Connection, pk: int, batch_pk: int, seconds: float) -> None:
    """Let go of a batch that cannot advance now. No dispatcher takes it for so many seconds."""
    _release(connection, batches, pk, [batch_pk], retry_at=Now() + seconds)


def release_jobs(connection: Connection, pk: int, job_pks: Collection[int]) -> None:
    _release(connection, jobs, pk, job_pks)


def blame_batch(connection: Connection, pk: int, batch_pk: int) -> None:
    """Let go of a batch, and count a crash against it that the dispatcher has survived."""
    for batch in _lock_held(connection, batches, pk, batches.c.pk == batch_pk):
        _count_crash(connection, batches, pk, batch, alone=True)


def blame_jobs(connection: Connection, pk: int, job_pks: Collection[int]) -> None:
    """Let go of these jobs, and count a crash against each that the dispatcher has survived."""
    for job in _lock_held(connection, jobs, pk, RECEIVED, jobs.c.pk.in_(job_pks)):
        _count_crash(connection, jobs, pk, job, alone=len(job_pks) == 1)


def revoke(connection: Connection, pk: int, *, crashed: bool) -> None:
    """End a lease, if it still exists, and free what it holds.

    A crash counts against the suspect that the dispatcher was working on alone, or else against all that it held.
    """
    lease = connection.execute(select(dispatchers).where(dispatchers.c.pk == pk).with_for_update()).first()
    if lease is None:
        return
    held = [(batches, batch) for batch in _lock_held(connection, batches, pk)]
    held += [(jobs, job) for job in _lock_held(connection, jobs, pk, RECEIVED)]
    for table, row in held:
        alone = row.id == lease.suspect_id
        if crashed and (alone or lease.suspect_id is None):
            may_be_chance = table is batches and not _note_crashed_slice(connection, row.pk, lease.suspect_slice)
            _count_crash(connection, table, pk, row, alone=alone, may_be_chance=may_be_chance)
        else:
            _release(connection, table, pk, [row.pk])
    connection.execute(delete(dispatchers).where(dispatchers.c.pk == pk))


def _lock_held(connection: Connection, table: Table, pk: int, *conditions: Any) -> list[Record]:
    """Lock rows that the lease holds, in the order in which a commit of results would."""
    held_pks = connection.scalars(select(table.c.pk).where(table.c.dispatcher_pk == pk, *conditions)).all()
    query = select(*table.c["pk", "id", "crashes", "dispatcher_pk"]).where(table.c.pk.in_(held_pks))
    locked = connection.execute(query.order_by(table.c.pk).with_for_update(key_share=True)).all()
    return [row for row in locked if row.dispatcher_pk == pk]


def _release(connection: Connection, table: Table, pk: int, row_pks: Collection[int], **values: Any) -> None:
    query = update(table).where(table.c.pk.in_(row_pks), table.c.dispatcher_pk == pk)
    connection.execute(query.values(dispatcher_pk=None, **values))


def _note_crashed_slice(connection: Connection, batch_pk: int, slice_number: int | None) -> bool:
    """Return whether the batch's last crash was in this slice too."""
    last = connection.scalar(select(batches.c.crashed_slice).where(batches.c.pk == batch_pk))
    connection.execute(update(batches).where(batches.c.pk == batch_pk).values(crashed_slice=slice_number))
    return slice_number is not None and slice_number == last


def _count_crash(
    connection: Connection, table: Table, pk: int, row: Record, *, alone: bool, may_be_chance: bool = False
) -> None:
    """Release a batch or job with one more crash. Only crashes that it had alone can fail it."""
    crashes = row.crashes + 1 if alone or row.crashes < SUSPECT_CRASHES else row.crashes
    if crashes < (MOST_CRASHES if may_be_chance else FATAL_CRASHES):
        _release(connection, table, pk, [row.pk], crashes=crashes)
        return
    log.error("%s fails, because dispatchers keep crashing on it", row.id)
    _release(connection, table, pk, [row.pk], crashes=0)
    cause = CRASH_CAUSE.format(row.id)
    if table is jobs:
        results.commit(connection, {row.pk: Result.failed(RequestError(cause, code=CRASH_CODE, status=500))})
        return
    open_lines = connection.scalar(
        select(batches.c.total - batches.c.completed - batches.c.failed).where(batches.c.pk == row.pk)
    )
    if open_lines:
        give_up_unread(connection, row.pk, CRASH_CODE, cause)
    else:  # It crashed in validating, or in writing its result files.
        close_without_files(connection, row.pk, CRASH_CODE, cause)
