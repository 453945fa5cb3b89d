"""API keys. Only their hashes are stored: a key is 256 random bits, so a fast hash is enough."""

import hashlib
import hmac
import secrets
from collections.abc import Sequence

from sqlalchemy import Connection, delete, insert, select, update

from prefixq.store.columns import Now, Record, has_id
from prefixq.store.schema import api_keys


def create(connection: Connection, tenant: str, max_priority: int | None = None) -> tuple[str, str]:
    """Make a key for a tenant. Returns the key's id, which is also its beginning, and the key."""
    key_id = f"pq-{secrets.token_hex(4)}"
    key = f"{key_id}-{secrets.token_urlsafe(32)}"
    row = {"id": key_id, "digest": _digest(key), "tenant": tenant, "max_priority": max_priority}
    connection.execute(insert(api_keys).values(**row, created_at=Now()))
    return key_id, key


def find(connection: Connection, key: str) -> Record | None:
    """Return the key's `tenant` and `max_priority`, or None if the key is unknown or revoked."""
    query = select(api_keys.c.tenant, api_keys.c.max_priority).where(api_keys.c.digest == _digest(key))
    return connection.execute(query).first()


def page_token(connection: Connection, key: str) -> str | None:
    """Return what stands for the key on the status page, and nowhere else. None if the key is unknown or revoked."""
    row = connection.execute(select(api_keys).where(api_keys.c.digest == _digest(key))).first()
    return None if row is None else _page_token(row)


def tenant_of_page_token(connection: Connection, token: str) -> str | None:
    """Return None if the token is not that of a key, or if the key has been revoked."""
    key_id, _, _ = token.partition(".")
    row = connection.execute(select(api_keys).where(has_id(api_keys.c.id, key_id))).first()
    if row is None or not token.isascii() or not hmac.compare_digest(token, _page_token(row)):
        return None
    return str(row.tenant)


def cap(connection: Connection, key_id: str, max_priority: int | None) -> bool:
    """Set or lift the highest priority of a key's later requests. Returns whether the key exists."""
    query = update(api_keys).where(has_id(api_keys.c.id, key_id)).values(max_priority=max_priority)
    return bool(connection.execute(query).rowcount)


def any_exists(connection: Connection) -> bool:
    return connection.scalar(select(api_keys.c.id).limit(1)) is not None


def listed(connection: Connection) -> Sequence[Record]:
    return connection.execute(select(api_keys, Now().label("now")).order_by(api_keys.c.created_at)).all()


def revoke(connection: Connection, key_id: str) -> bool:
    """Delete a key. Returns whether it existed."""
    return bool(connection.execute(delete(api_keys).where(has_id(api_keys.c.id, key_id))).rowcount)


def _page_token(row: Record) -> str:
    return f"{row.id}.{hmac.new(row.digest.encode(), b'status page', 'sha256').hexdigest()}"


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
