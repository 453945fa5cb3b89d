"""Batches, and the steps between their statuses. A step names the status that it expects, so it is safe to repeat."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, text, update

from prefixq.protocol.batch_file import Problem
from prefixq.protocol.errors import RequestError, not_found
from prefixq.protocol.submissions import BatchSubmission
from prefixq.store import files, webhooks
from prefixq.store.batch_log import log_end
from prefixq.store.columns import STATEMENT_TIME, Now, Record, has_id, new_id
from prefixq.store.idempotency import Idempotency
from prefixq.store.models import SERVICE
from prefixq.store.paging import Page, read_page
from prefixq.store.schema import (
    ENDED_BATCH,
    EXPIRABLE_BATCH,
    IS_ENDED_BATCH,
    IS_OPEN_BATCH,
    OPEN_BATCH,
    batches,
    dispatchers,
    leases,
    models,
    token_chunks,
)
from prefixq.store.schema import files as files_table

_COLUMNS = [column for column in batches.c if column is not batches.c.input_checksums]
_INPUT_FILENAME = files.name_of(batches.c.input_file_id).label("input_filename")
_BATCHES = select(*_COLUMNS, models.c.name.label("model_name"), _INPUT_FILENAME, Now().label("now")).outerjoin_from(
    batches, models
)
_BY_KEY = _BATCHES.where(batches.c.pk == bindparam("batch_pk"))
_OVERDUE = select(batches.c.pk).where(
    text(EXPIRABLE_BATCH), batches.c.scope == bindparam("own_scope"), batches.c.expires_at < STATEMENT_TIME
)


def submit(
    connection: Connection,
    tenant: str,
    submission: BatchSubmission,
    idempotency: Idempotency,
    admit: Callable[[Connection, str, int], None],
    priority: int = 0,
) -> Record:
    """Create a batch of an uploaded file, or return the one that its idempotency key made before.

    Raises RequestError. `admit` is given the tenant and the number of lines, and may raise too.
    """
    earlier_id = idempotency.earlier_id(connection, batches)
    if earlier_id is not None:
        return get(connection, tenant, earlier_id)
    file = files.get(connection, tenant, submission.input_file_id)
    if file.purpose != "batch":
        message = f"{file.id} has the purpose {file.purpose!r}. Upload the input with the purpose 'batch'."
        raise RequestError(message, code="invalid_value", param="input_file_id")
    admit(connection, tenant, file.lines)
    return create(
        connection,
        SERVICE,
        file.id,
        tenant=tenant,
        priority=priority,
        endpoint=submission.endpoint,
        completion_window=submission.completion_window,
        expires_at=Now() + submission.window_seconds,
        output_lifetime=submission.output_expires_after and submission.output_expires_after.seconds,
        metadata=submission.metadata,
        **asdict(idempotency),
    )


def create(connection: Connection, scope: str, input_file_id: str, **values: Any) -> Record:
    """Add a batch with the status `validating`. `values` are its other columns."""
    row = {"id": new_id("batch_"), "scope": scope, "status": "validating", "input_file_id": input_file_id, **values}
    pk = connection.execute(insert(batches).values(**row, created_at=Now()).returning(batches.c.pk)).scalar_one()
    return by_key(connection, pk)


def get(connection: Connection, tenant: str, batch_id: str) -> Record:
    """Return a tenant's batch. Raises RequestError if there is none."""
    own = _BATCHES.where(batches.c.scope == SERVICE, batches.c.tenant == tenant)
    batch = connection.execute(own.where(has_id(batches.c.id, batch_id))).first()
    if batch is None:
        raise not_found("batch", batch_id)
    return batch


def by_key(connection: Connection, pk: int) -> Record:
    return connection.execute(_BY_KEY, {"batch_pk": pk}).one()


def page(connection: Connection, tenant: str, after: str | None, limit: int, scope: str = SERVICE) -> Page:
    """Return a page as `read_page` does, newest first."""
    return read_page(connection, batches, _BATCHES.where(batches.c.scope == scope), tenant, after, limit)


def oldest_open(connection: Connection, tenant: str, limit: int) -> Page:
    """Return the first of a tenant's batches that have not ended. It reads no other batch."""
    query = _BATCHES.where(text(IS_OPEN_BATCH), batches.c.scope == SERVICE)
    return read_page(connection, batches, query, tenant, None, limit, newest_first=False)


def ended_page(connection: Connection, tenant: str, after: str | None, limit: int) -> Page:
    """Return a page of the batches that have ended, newest first. It reads no other batch."""
    query = _BATCHES.where(text(IS_ENDED_BATCH), batches.c.scope == SERVICE)
    return read_page(connection, batches, query, tenant, after, limit)


def any_open(connection: Connection, scope: str) -> bool:
    query = select(batches.c.pk).where(batches.c.status.in_(OPEN_BATCH), batches.c.scope == scope)
    return connection.scalar(query.limit(1)) is not None


def overdue(connection: Connection, scope: str) -> Sequence[int]:
    """Return the batches whose completion window has ended, and that `mark_expired` has not marked yet."""
    return connection.scalars(_OVERDUE, {"own_scope": scope}).all()


def mark_expired(connection: Connection, pks: Sequence[int]) -> None:
    """Mark these batches for the dispatcher to end, unless they are ending already."""
    for pk in sorted(pks):  # The order in which a commit of results locks them.
        query = update(batches).where(batches.c.pk == pk, text(EXPIRABLE_BATCH))
        connection.execute(query.values(ending="expired", retry_at=0))


def input_size(connection: Connection, batch: Record) -> int | None:
    """Return the bytes that the batch's input file had when it was stored."""
    size: int | None = connection.scalar(select(files_table.c.bytes).where(files_table.c.id == batch.input_file_id))
    return size


def input_checksums(connection: Connection, pk: int) -> bytes | None:
    checksums: bytes | None = connection.scalar(select(batches.c.input_checksums).where(batches.c.pk == pk))
    return checksums


def move(connection: Connection, pk: int, expected: str, status: str, **values: Any) -> bool:
    """Change a batch's status and note the time. Returns False, and changes nothing, if it is not as `expected`."""
    if status in ENDED_BATCH:
        values["webhook_due_at"] = webhooks.DUE_AT_END
    query = update(batches).where(batches.c.pk == pk, batches.c.status == expected)
    return bool(connection.execute(query.values(status=status, **{f"{status}_at": Now()}, **values)).rowcount)


def cancel(connection: Connection, tenant: str, batch_id: str) -> Record:
    """Mark a batch as `cancelling`, for the dispatcher to end. Raises RequestError if it is too late for that."""
    batch = get(connection, tenant, batch_id)
    moved = start_cancelling(connection, batch.pk)
    batch = by_key(connection, batch.pk)
    if not moved and batch.status not in ("cancelling", "cancelled"):
        raise RequestError(f"The batch is {batch.status} and cannot be cancelled.", code="not_cancellable", status=409)
    return batch


def start_cancelling(connection: Connection, pk: int) -> bool:
    """Mark a batch as `cancelling`. Returns False if it is ending already."""
    return any(move(connection, pk, status, "cancelling", retry_at=0) for status in ("validating", "in_progress"))


def count_prepared(connection: Connection, pk: int, before: int, added: int) -> bool:
    """Count `added` more lines as prepared. Returns False if they were prepared or given up since `before`.

    That clears the batch of its crashes, since it has got past them.
    """
    query = update(batches).where(batches.c.pk == pk, batches.c.prepared == before, batches.c.total >= before + added)
    return bool(connection.execute(query.values(prepared=before + added, crashes=0)).rowcount)


def give_up_unread(connection: Connection, pk: int, code: str, cause: str) -> None:
    """Take a batch's unread lines off its total, note the cause, and mark it for the dispatcher to end.

    It ends as failed, unless it was cancelled or has expired.
    """
    query = select(batches.c.total, batches.c.prepared, batches.c.ending, batches.c.errors).where(batches.c.pk == pk)
    batch = connection.execute(query.with_for_update(key_share=True)).one()
    unread = batch.total - batch.prepared
    loss = f" Of its {batch.total:,} requests, the last {unread:,} were never read." if unread else ""
    errors = [*(batch.errors or ()), asdict(Problem(code, cause + loss))]
    values = {"total": batch.prepared, "ending": batch.ending or "failed", "errors": errors}
    connection.execute(update(batches).where(batches.c.pk == pk).values(values))


def close_without_files(connection: Connection, pk: int, code: str, cause: str) -> None:
    """Fail a batch that has no open job, and note the cause. Its results stay in their rows."""
    batch = by_key(connection, pk)
    errors = [*(batch.errors or ()), asdict(Problem(code, cause))]
    if batch.status in OPEN_BATCH and move(connection, pk, batch.status, "failed", errors=errors):
        drop_chunks(connection, pk)
        log_end(by_key(connection, pk))


def drop_chunks(connection: Connection, pk: int) -> None:
    """Remove a batch's tokens. Call it once all its jobs have ended."""
    connection.execute(delete(token_chunks).where(token_chunks.c.batch_pk == pk))


def forget(connection: Connection, pk: int, input_file_id: str) -> None:
    """Remove an ended batch of a run, with its jobs and its input file. The caller deletes that file's content."""
    connection.execute(delete(batches).where(batches.c.pk == pk))
    connection.execute(delete(files_table).where(files_table.c.id == input_file_id))


def forget_scope(connection: Connection, scope: str) -> Sequence[str]:
    """Remove all of a finished run. Returns the ids of the files, whose contents the caller deletes."""
    connection.execute(delete(dispatchers).where(dispatchers.c.scope == scope))
    connection.execute(delete(batches).where(batches.c.scope == scope))
    own_models = select(models.c.pk).where(models.c.scope == scope)
    connection.execute(delete(leases).where(leases.c.model_pk.in_(own_models)))
    connection.execute(delete(models).where(models.c.scope == scope))
    return connection.scalars(delete(files_table).where(files_table.c.scope == scope).returning(files_table.c.id)).all()
