"""Turns every failure into a response with OpenAI's error body."""

import errno
from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from prefixq.api.bodies import AsciiJson
from prefixq.protocol.errors import RequestError, quoted

HEADERS = {
    401: {"www-authenticate": "Bearer"},
    409: {"x-should-retry": "false"},  # OpenAI's clients would repeat it.
    429: {"retry-after": "10"},
    503: {"retry-after": "2"},
}


def handle_errors(app: FastAPI) -> None:
    """Replaces the application's own error responses, also for exceptions that nothing expects."""
    for kind in (RequestError, RequestValidationError, HTTPException, ClientDisconnect, OperationalError, Exception):
        app.add_exception_handler(kind, _respond)


def error_response(error: RequestError, headers: Mapping[str, str] | None = None) -> AsciiJson:
    """Returns the response with the headers that its status always has, or else with these."""
    return AsciiJson(error.body(), error.status, HEADERS.get(error.status) or headers)


async def _respond(request: Request, exception: Exception) -> AsciiJson:
    return error_response(_as_request_error(request, exception), getattr(exception, "headers", None))


def _as_request_error(request: Request, exception: Exception) -> RequestError:
    match exception:
        case RequestError():
            return exception
        case RequestValidationError():
            problem = exception.errors()[0]
            name = str(problem["loc"][-1])
            return RequestError(f"Invalid '{name}': {problem['msg']}.", code="invalid_value", param=name)
        case HTTPException(status_code=404 | 405):
            message = f"There is no route {request.method} {quoted(request.scope['path'])}. See /docs."
            return RequestError(message, code="unknown_route", status=exception.status_code)
        case HTTPException():
            return RequestError(exception.detail, status=exception.status_code)
        case ClientDisconnect():
            return RequestError("The client closed the connection before it had sent the whole body.")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return RequestError("The server's disk is full. Free some space and try again.", status=507)
        case OperationalError() | PoolTimeout():
            return RequestError(
                "The database is unavailable. Try again, with an Idempotency-Key if you submit.", status=503
            )
    return RequestError("The server failed. Its log has the cause.", status=500)
