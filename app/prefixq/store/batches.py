"""Batches, and the steps between their statuses. A step names the status that it expects, so it is safe to repeat."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from prefixq.protocol.errors import RequestError, not_found
from prefixq.protocol.submissions import BatchSubmission
from prefixq.store import files
from prefixq.store.columns import Now, Record, has_id, new_id
from prefixq.store.idempotency import Idempotency
from prefixq.store.models import SERVICE
from prefixq.store.paging import Page, read_page
from prefixq.store.schema import OPEN_BATCH, batches, leases, models, token_chunks
from prefixq.store.schema import files as files_table

_BATCHES = select(batches, models.c.name.label("model_name"), Now().label("now")).outerjoin_from(batches, models)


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
    return connection.execute(_BATCHES.where(batches.c.pk == pk)).one()


def page(connection: Connection, tenant: str, after: str | None, limit: int, scope: str = SERVICE) -> Page:
    """Return a page as `read_page` does, newest first."""
    return read_page(connection, batches, _BATCHES.where(batches.c.scope == scope), tenant, after, limit)


def unfinished(connection: Connection, scope: str) -> Sequence[Record]:
    query = _BATCHES.where(batches.c.status.in_(OPEN_BATCH), batches.c.scope == scope)
    return connection.execute(query.order_by(batches.c.pk)).all()


def move(connection: Connection, pk: int, expected: str, status: str, **values: Any) -> bool:
    """Change a batch's status and note the time. Returns False, and changes nothing, if it is not as `expected`."""
    query = update(batches).where(batches.c.pk == pk, batches.c.status == expected)
    return bool(connection.execute(query.values(status=status, **{f"{status}_at": Now()}, **values)).rowcount)


def cancel(connection: Connection, tenant: str, batch_id: str) -> Record:
    """Mark a batch as `cancelling`, for the dispatcher to end. Raises RequestError if it is too late for that."""
    batch = get(connection, tenant, batch_id)
    moved = any(move(connection, batch.pk, status, "cancelling") for status in ("validating", "in_progress"))
    batch = by_key(connection, batch.pk)
    if not moved and batch.status not in ("cancelling", "cancelled"):
        raise RequestError(f"The batch is {batch.status} and cannot be cancelled.", code="not_cancellable", status=409)
    return batch


def count_prepared(connection: Connection, pk: int, before: int, added: int) -> bool:
    """Count `added` more lines as prepared. Returns False if another process has prepared them since `before`."""
    query = update(batches).where(batches.c.pk == pk, batches.c.prepared == before).values(prepared=before + added)
    return bool(connection.execute(query).rowcount)


def forgo_unprepared(connection: Connection, pk: int) -> None:
    """Give up the unread lines of a cancelled or expired batch whose input file is gone."""
    errors = [{"code": "file_not_found", "message": "The input file is gone, and its last lines were never read."}]
    connection.execute(update(batches).where(batches.c.pk == pk).values(total=batches.c.prepared, errors=errors))


def drop_chunks(connection: Connection, pk: int) -> None:
    """Remove a batch's tokens. Call it once all its jobs have ended."""
    connection.execute(delete(token_chunks).where(token_chunks.c.batch_pk == pk))


def forget_scope(connection: Connection, scope: str) -> Sequence[str]:
    """Remove all of a finished run. Returns the ids of the files, whose contents the caller deletes."""
    connection.execute(delete(batches).where(batches.c.scope == scope))
    own_models = select(models.c.pk).where(models.c.scope == scope)
    connection.execute(delete(leases).where(leases.c.model_pk.in_(own_models)))
    connection.execute(delete(models).where(models.c.scope == scope))
    return connection.scalars(delete(files_table).where(files_table.c.scope == scope).returning(files_table.c.id)).all()
