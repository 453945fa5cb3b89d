"""API keys. Only their hashes are stored: a key is 256 random bits, so a fast hash is enough."""

import hashlib
import secrets
from collections.abc import Sequence

from sqlalchemy import Connection, delete, insert, select

from prefixq.store.columns import Now, Record, has_id
from prefixq.store.schema import api_keys


def create(connection: Connection, tenant: str) -> tuple[str, str]:
    """Make a key for a tenant. Returns the key's id, which is also its beginning, and the key."""
    key_id = f"pq-{secrets.token_hex(4)}"
    key = f"{key_id}-{secrets.token_urlsafe(32)}"
    connection.execute(insert(api_keys).values(id=key_id, digest=_digest(key), tenant=tenant, created_at=Now()))
    return key_id, key


def tenant_of(connection: Connection, key: str) -> str | None:
    """Return the key's tenant, or None if the key is unknown or revoked."""
    tenant: str | None = connection.scalar(select(api_keys.c.tenant).where(api_keys.c.digest == _digest(key)))
    return tenant


def any_exists(connection: Connection) -> bool:
    return connection.scalar(select(api_keys.c.id).limit(1)) is not None


def listed(connection: Connection) -> Sequence[Record]:
    return connection.execute(select(api_keys, Now().label("now")).order_by(api_keys.c.created_at)).all()


def revoke(connection: Connection, key_id: str) -> bool:
    """Delete a key. Returns whether it existed."""
    return bool(connection.execute(delete(api_keys).where(has_id(api_keys.c.id, key_id))).rowcount)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
