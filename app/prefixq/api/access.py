"""Authentication: which tenant a request belongs to."""

from typing import Annotated

from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from prefixq.api.service import CurrentService
from prefixq.protocol.errors import RequestError
from prefixq.store import keys
from prefixq.store.schema import DEFAULT_TENANT

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def authenticate(service: CurrentService, credentials: Credentials) -> str:
    """Returns the key's tenant, or the default tenant while no key is needed. Raises a RequestError with 401."""
    with service.database.read() as connection:
        tenant = keys.tenant_of(connection, credentials.credentials) if credentials else None
        if tenant:
            return tenant
        if not service.limits.needs_key and not keys.any_exists(connection):
            return DEFAULT_TENANT
    problem = "This API key is not known" if credentials else "There is no API key"
    message = f"{problem}. Send 'Authorization: Bearer KEY', with a key from `prefixq keys create`."
    raise RequestError(message, code="invalid_api_key", status=401)


Tenant = Annotated[str, Depends(authenticate)]
