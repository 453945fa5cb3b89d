"""Whose request it is."""

from typing import Annotated

from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from prefixq.api.service import TheService
from prefixq.protocol.errors import RequestError
from prefixq.store import keys
from prefixq.store.schema import DEFAULT_TENANT

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def authenticate(service: TheService, credentials: Credentials) -> str:
    with service.database.read() as connection:
        if credentials and (tenant := keys.tenant_of(connection, credentials.credentials)):
            return tenant
        if not service.limits.needs_key and not keys.any_exists(connection):
            return DEFAULT_TENANT
    problem = "This API key is not known" if credentials else "There is no API key"
    message = f"{problem}. Send 'Authorization: Bearer KEY', with a key from `prefixq keys create`."
    raise RequestError(message, code="invalid_api_key", status=401)


Tenant = Annotated[str, Depends(authenticate)]
