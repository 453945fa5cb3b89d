"""Authentication: which tenant a request belongs to, and which priorities it may have."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from prefixq.api.service import CurrentService
from prefixq.protocol.errors import RequestError
from prefixq.protocol.submissions import URGENT
from prefixq.store import keys
from prefixq.store.schema import DEFAULT_TENANT

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


@dataclass(frozen=True)
class Rights:
    tenant: str
    max_priority: int = URGENT

    def capped(self, priority: int) -> int:
        """Returns what a request gets in place of a priority that it did not choose itself."""
        return min(priority, self.max_priority)

    def check(self, priority: int) -> None:
        """Raises a RequestError with 403 for a priority above the key's."""
        if priority > self.max_priority:
            message = f"This API key allows priorities up to {self.max_priority}. Lower 'priority', or leave it out."
            raise RequestError(message, code="priority_not_allowed", param="priority", status=403)


def authenticate(service: CurrentService, credentials: Credentials) -> Rights:
    """Returns the key's rights, or the default tenant's while no key is needed. Raises a RequestError with 401."""
    with service.database.read() as connection:
        key = keys.find(connection, credentials.credentials) if credentials else None
        if key:
            return Rights(key.tenant, URGENT if key.max_priority is None else key.max_priority)
        if not service.limits.needs_key and not keys.any_exists(connection):
            return Rights(DEFAULT_TENANT)
    problem = "This API key is not known" if credentials else "There is no API key"
    message = f"{problem}. Send 'Authorization: Bearer KEY', with a key from `prefixq keys create`."
    raise RequestError(message, code="invalid_api_key", status=401)


Caller = Annotated[Rights, Depends(authenticate)]


async def _tenant(caller: Caller) -> str:
    return caller.tenant


Tenant = Annotated[str, Depends(_tenant)]
