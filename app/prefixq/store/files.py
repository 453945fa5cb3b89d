"""The rows of uploaded and result files."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, ScalarSelect, exists, insert, or_, select, update

from prefixq.protocol.errors import not_found
from prefixq.store.columns import Now, Record, has_id
from prefixq.store.models import SERVICE
from prefixq.store.paging import Page, read_page
from prefixq.store.schema import OPEN_BATCH, batches, files

_VISIBLE = select(files).where(files.c.scope == SERVICE, or_(files.c.expires_at.is_(None), files.c.expires_at > Now()))
_NEEDED = exists().where(batches.c.status.in_(OPEN_BATCH), batches.c.input_file_id == files.c.id)


def add(connection: Connection, file_id: str, lifetime: int | None, **values: Any) -> Record:
    """Add a file's row. `values` are `scope`, `tenant`, `filename`, `purpose`, `bytes` and `lines`."""
    expires_at = None if lifetime is None else Now() + lifetime
    query = insert(files).values(id=file_id, created_at=Now(), expires_at=expires_at, **values)
    return connection.execute(query.returning(files)).one()


def get(connection: Connection, tenant: str, file_id: str) -> Record:
    """Return a tenant's file. Raises RequestError if there is none, or if it is deleted or has expired."""
    file = connection.execute(_VISIBLE.where(has_id(files.c.id, file_id), files.c.tenant == tenant)).first()
    if file is None:
        raise not_found("file", file_id)
    return file


def among(connection: Connection, tenant: str, file_ids: Sequence[str | None]) -> Sequence[Record]:
    """Return those of these files that the tenant still has."""
    return connection.execute(_VISIBLE.where(files.c.id.in_(file_ids), files.c.tenant == tenant)).all()


def name_of(file_id: ColumnElement[str]) -> ScalarSelect[Any]:
    """Return a subquery for a file's name. It is null once the file is deleted or has expired."""
    return _VISIBLE.with_only_columns(files.c.filename).where(files.c.id == file_id).scalar_subquery()


def page(
    connection: Connection, tenant: str, purpose: str | None, after: str | None, limit: int, newest_first: bool
) -> Page:
    query = _VISIBLE if purpose is None else _VISIBLE.where(has_id(files.c.purpose, purpose))
    return read_page(connection, files, query, tenant, after, limit, newest_first)


def delete(connection: Connection, tenant: str, file_id: str) -> None:
    """Hide a file at once. The dispatcher removes its contents when no open batch needs them."""
    file = get(connection, tenant, file_id)
    connection.execute(update(files).where(files.c.pk == file.pk).values(expires_at=Now()))


def is_needed(connection: Connection, file_id: str) -> bool:
    """Return whether an open batch still reads the file."""
    return connection.scalar(select(files.c.pk).where(files.c.id == file_id, _NEEDED)) is not None


def purgeable(connection: Connection, scope: str) -> Sequence[str]:
    """Return the ids of some deleted and expired files that no open batch still reads."""
    query = select(files.c.id).where(files.c.expires_at <= Now(), ~files.c.purged, files.c.scope == scope, ~_NEEDED)
    return connection.scalars(query.limit(1000)).all()


def mark_purged(connection: Connection, file_ids: Sequence[str]) -> None:
    connection.execute(update(files).where(files.c.id.in_(file_ids)).values(purged=True, filename=""))
