"""Reading request bodies within their limits, and writing responses."""

import json
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.types import Message

from prefixq.protocol.errors import RequestError, too_many_values
from prefixq.protocol.json_text import MAX_REQUEST_BYTES, TooManyValuesError, parse_json, to_json
from prefixq.protocol.shape import Shape


class AsciiJson(JSONResponse):
    """A JSON response in plain ASCII. Starlette's own encoding fails on a lone surrogate, which an id may hold."""

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def with_size_limit(request: Request, limit: int, fix: str) -> Request:
    """Returns the request with a body that raises a RequestError past `limit` bytes, or raises if it declares more."""
    size = f"{limit >> 20:,} MiB" if limit % (1 << 20) == 0 else f"{limit:,} bytes"
    too_large = RequestError(f"The body is over the limit of {size}. {fix}", code="too_large", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise too_large
        return message

    return Request(request.scope, receive)


async def _json_body(request: Request) -> Any:
    try:
        body = await with_size_limit(request, MAX_REQUEST_BYTES, "Shorten the request.").body()
        return parse_json(body.decode(json.detect_encoding(body), "surrogatepass"))
    except TooManyValuesError as error:
        raise too_many_values(str(error)) from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None


JsonBody = Annotated[Any, Depends(_json_body)]


def request_docs(shape: type[Shape], example: dict[str, Any]) -> dict[str, Any]:
    """Returns the OpenAPI entry of a body that a route parses itself."""
    schema = shape.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            node = definitions[node["$ref"].removeprefix("#/$defs/")]
        return {key: inline(value) for key, value in node.items()}

    content = {"application/json": {"schema": inline(schema), "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def response_docs(schema: type[BaseModel], status: int = 200) -> dict[int | str, dict[str, Any]]:
    """Returns the OpenAPI entry of a response that a route builds itself."""
    return {status: {"model": schema}}
