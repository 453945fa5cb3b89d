"""Turns every failure into a response with OpenAI's error body."""

import logging
from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from prefixq.api.bodies import AsciiJson
from prefixq.protocol.errors import RequestError, quoted
from prefixq.store.disk import is_disk_full

log = logging.getLogger(__name__)

HEADERS = {
    401: {"www-authenticate": "Bearer"},
    409: {"x-should-retry": "false"},  # OpenAI's clients would repeat it.
    429: {"retry-after": "10"},
    503: {"retry-after": "2"},
}
FULL_DISKS = {
    "database": "The disk of the server's database is full. Free some space there, or delete files on it.",
    "files": "The disk of the server's files is full. Delete files, or free some space there.",
    "uploads": "The disk of the server's temporary folder, where large bodies wait, is full. Free some space there.",
}
STATEFUL_ROUTES = ("/v1/responses/resp_", "/v1/conversations")
EXPECTED = (
    RequestError,
    RequestValidationError,
    HTTPException,
    ClientDisconnect,
    OperationalError,
    PoolTimeout,
    OSError,
)


def disk_full(disk: str) -> RequestError:
    return RequestError(FULL_DISKS[disk], code="disk_full", status=507)


def handle_errors(app: FastAPI) -> None:
    """Replaces the application's own error responses, also for exceptions that nothing expects."""
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, _respond)


def error_response(error: RequestError, headers: Mapping[str, str] | None = None) -> AsciiJson:
    """Returns the response with the headers that its status always has, or else with these."""
    return AsciiJson(error.body(), error.status, HEADERS.get(error.status) or headers)


async def _respond(request: Request, exception: Exception) -> AsciiJson:
    return error_response(as_request_error(request, exception), getattr(exception, "headers", None))


def as_request_error(request: Request, exception: Exception) -> RequestError:
    """Returns what the caller is told of any exception."""
    match exception:
        case RequestError():
            return exception
        case RequestValidationError():
            problem = exception.errors()[0]
            name = str(problem["loc"][-1])
            return RequestError(f"Invalid '{name}': {problem['msg']}.", code="invalid_value", param=name)
        case HTTPException(status_code=404) if request.scope["path"].startswith(STATEFUL_ROUTES):
            message = f"There is no route {request.method} {quoted(request.scope['path'])}: no response is stored."
            return RequestError(f"{message} Use POST /v1/responses, or /v1/jobs.", code="unknown_route", status=404)
        case HTTPException(status_code=404 | 405):
            message = f"There is no route {request.method} {quoted(request.scope['path'])}. See /docs."
            return RequestError(message, code="unknown_route", status=exception.status_code)
        case HTTPException():
            return RequestError(exception.detail, status=exception.status_code)
        case ClientDisconnect():
            return RequestError("The client closed the connection before it had sent the whole body.")
        case OperationalError() if is_disk_full(exception):
            return disk_full("database")
        case OSError() if is_disk_full(exception):
            return disk_full("uploads")
        case ConnectionError():
            log.warning("the files cannot be reached (%s)", exception)
            return RequestError("The server cannot reach its files. Try again.", code="files_unavailable", status=503)
        case OSError():
            log.error("a request failed", exc_info=exception)
        case OperationalError() | PoolTimeout():
            return RequestError(
                "The database is unavailable. Try again, with an Idempotency-Key if you submit.", status=503
            )
    return RequestError("The server failed. Its log has the cause.", status=500)
