"""OpenAI's error body."""

import reprlib
from typing import Any

from pydantic import ValidationError


class RequestError(Exception):
    """A request is refused, or one line of a batch fails. The message names the cause and the fix."""

    def __init__(self, message: str, *, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def quoted(value: object) -> str:
    """Return a user's value as a message shows it: short, on one line, and without control characters."""
    shortener = reprlib.Repr()  # Unlike `repr`, it does not copy all of a large value.
    shortener.maxlevel = 3
    shortener.maxstring = 200
    text = shortener.repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def not_found(kind: str, name: str) -> RequestError:
    return RequestError(f"There is no {kind} {quoted(name)}.", code="not_found", status=404)


def too_many_values(reason: str) -> RequestError:
    return RequestError(f"The request is too large: {reason}. Shorten it, or split it.", code="too_many_values")


def invalid(error: ValidationError) -> RequestError:
    """Return the first problem that pydantic found, with the option's path as its `param`."""
    problem = error.errors(include_url=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in problem["loc"])
    param = path[1:81] or None  # Without the leading dot, and at most 80 characters.
    if problem["type"] == "extra_forbidden":
        message = f"The option {quoted(param)} is not supported. Remove it, or check its spelling."
        return RequestError(message, code="unsupported_parameter", param=param)
    if problem["type"] == "missing":
        return RequestError(f"{quoted(param)} is required.", code="missing_required_parameter", param=param)
    reason = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    message = f"Invalid {quoted(param) if param else 'request'}: {reason.removeprefix('Value error, ')}."
    return RequestError(message, code="invalid_value", param=param)
