"""Who is looking at the page. A key is typed once, and the browser then holds a token that can only read the page."""

from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from prefixq.api.access import Credentials, authenticate
from prefixq.api.bodies import with_size_limit
from prefixq.api.page.rendering import PageRoute, render
from prefixq.api.service import CurrentService, Service
from prefixq.store import keys

FORM_BYTES = 4096

router = APIRouter(route_class=PageRoute, include_in_schema=False)


@dataclass(frozen=True)
class PageVisitor:
    tenant: str
    is_signed_in: bool


def _visitor(request: Request, service: CurrentService, credentials: Credentials) -> PageVisitor:
    """Goes by the cookie, and otherwise as the API does. Raises a RequestError with 401."""
    with service.database.read() as connection:
        tenant = keys.tenant_of_page_token(connection, request.cookies.get(_cookie_name(request), ""))
    if tenant is not None:
        return PageVisitor(tenant, is_signed_in=True)
    return PageVisitor(authenticate(service, credentials).tenant, is_signed_in=False)


Visitor = Annotated[PageVisitor, Depends(_visitor)]


@router.post("/sign-in")
async def sign_in(request: Request, service: CurrentService) -> Response:
    """Takes the form's `key`, and leads to the page of its `batch_id` if it has one."""
    limited = with_size_limit(request, FORM_BYTES, "Paste only the key.")
    async with limited.form(max_files=0) as form:
        key = str(form.get("key", "")).strip()
        batch_id = str(form.get("batch_id", ""))
    token = await run_in_threadpool(_page_token, service, key)
    if token is None:
        return render(request, "sign_in.html", status=401, was_refused=True, batch_id=batch_id)
    response = RedirectResponse(f"./batches/{quote(batch_id, safe='')}" if batch_id else "./", status_code=303)
    # Without a path, the cookie holds for the folder of this route, which a proxy may have moved.
    response.set_cookie(_cookie_name(request), token, path=None, httponly=True, secure=request.url.is_secure)
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    response = RedirectResponse("./", status_code=303)
    response.set_cookie(_cookie_name(request), max_age=0, path=None)
    return response


def _page_token(service: Service, key: str) -> str | None:
    with service.database.read() as connection:
        return keys.page_token(connection, key)


def _cookie_name(request: Request) -> str:
    """Browsers share cookies between a host's ports, and each port may be another server."""
    return f"prefixq{request.url.port or ''}"
