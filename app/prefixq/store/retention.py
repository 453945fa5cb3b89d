"""Removes what ended long ago, a bounded amount at a time."""

from sqlalchemy import Connection, delete, select, update

from prefixq.store.columns import Now
from prefixq.store.models import SERVICE
from prefixq.store.schema import ENDED_AT, batches, files, jobs

ROWS = 5000


def remove_old(connection: Connection, seconds: float) -> bool:
    """Remove some of the files, jobs and batches that are older than `seconds`. Returns whether more may be due."""
    cutoff = connection.execute(select(Now())).scalar_one() - seconds  # A plain number can bound an index scan.
    old_files = (files.c.scope == SERVICE, files.c.created_at < cutoff)
    # A file with an expiry of its own keeps it. The sweep deletes the contents once no open batch reads them.
    connection.execute(update(files).where(*old_files, files.c.expires_at.is_(None)).values(expires_at=Now()))
    connection.execute(delete(files).where(*old_files, files.c.purged))

    due = select(jobs.c.pk).where(jobs.c.batch_pk.is_(None), jobs.c.finished_at < cutoff)
    removed_jobs = connection.execute(delete(jobs).where(jobs.c.pk.in_(due.limit(ROWS)))).rowcount

    batch_pk = connection.scalar(select(batches.c.pk).where(batches.c.scope == SERVICE, cutoff > ENDED_AT).limit(1))
    if batch_pk is not None:
        lines = select(jobs.c.pk).where(jobs.c.batch_pk == batch_pk).limit(ROWS)
        removed_lines = connection.execute(delete(jobs).where(jobs.c.pk.in_(lines))).rowcount
        if removed_lines < ROWS:
            connection.execute(delete(batches).where(batches.c.pk == batch_pk))
    return removed_jobs == ROWS or batch_pk is not None
