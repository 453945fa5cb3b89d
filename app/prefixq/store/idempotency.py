"""`Idempotency-Key`: a repeated submission returns what the first one made."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Table, select

from prefixq.protocol.errors import RequestError
from prefixq.store.database import advisory_lock

MAX_KEY_LENGTH = 512


@dataclass(frozen=True)
class Idempotency:
    idempotency_key: str | None = None
    request_hash: str | None = None

    @classmethod
    def of(cls, tenant: str, key: str | None, request: Any) -> "Idempotency":
        """Raises RequestError for a key that is too long."""
        if not key:
            return cls()
        if len(key) > MAX_KEY_LENGTH:
            message = f"The Idempotency-Key is over {MAX_KEY_LENGTH} characters. Use a shorter one, such as a UUID."
            raise RequestError(message, code="invalid_value", param="Idempotency-Key")
        return cls(idempotency_key=_digest([tenant, key]), request_hash=_digest(request))

    def earlier_id(self, connection: Connection, table: Table) -> str | None:
        """Return the id of the row that this key made, if any. Raises RequestError if that was another request.

        Other submissions with this key wait until the transaction ends.
        """
        if self.idempotency_key is None:
            return None
        advisory_lock(connection, self.idempotency_key)
        query = select(table.c.id, table.c.request_hash).where(table.c.idempotency_key == self.idempotency_key)
        earlier = connection.execute(query).first()
        if earlier is not None and earlier.request_hash != self.request_hash:
            message = f"This Idempotency-Key was used for a different request ({earlier.id}). Use a new key."
            raise RequestError(message, code="idempotency_key_reused", status=409)
        return None if earlier is None else str(earlier.id)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
