"""Reading request bodies within their limits, and writing responses."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

import msgspec
from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.types import Message

from prefixq.protocol.errors import RequestError, too_many_values
from prefixq.protocol.json_text import MAX_REQUEST_BYTES, TooManyValuesError, parse_json, to_json
from prefixq.protocol.shape import Shape

SMALL_BYTES = 64 << 10
MEDIUM_BYTES = 1 << 20

Outcome = TypeVar("Outcome")


class AsciiJson(JSONResponse):
    """A JSON response in plain ASCII. Starlette's own encoding fails on a lone surrogate, which an id may hold."""

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


class StoredJson(JSONResponse):
    """A response in which all of users' text is `msgspec.Raw`, as the database holds it. None of that is parsed."""

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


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


class JsonBodies:
    """Receives and parses requests' JSON bodies, in memory that does not grow with their number.

    A body that is not small waits in a temporary file for a thread of its size's lane. Tenants take turns there.
    """

    def __init__(self) -> None:
        self._medium = _Lane(threads=2)
        self._large = _Lane(threads=1)

    async def handle(self, request: Request, tenant: str, handler: Callable[[Any], Outcome]) -> Outcome:
        """Calls `handler` with the parsed body, on a thread, and returns what it returns. Raises RequestError."""
        request = with_size_limit(request, MAX_REQUEST_BYTES, "Shorten the request.")
        with SpooledTemporaryFile(SMALL_BYTES) as file:
            async for part in request.stream():
                if file.tell() + len(part) <= SMALL_BYTES:
                    file.write(part)
                else:
                    await asyncio.to_thread(file.write, part)
            work = partial(_handled, file, handler)
            if file.tell() <= SMALL_BYTES:
                return await run_in_threadpool(work)
            lane = self._medium if file.tell() <= MEDIUM_BYTES else self._large
            return await lane.run(tenant, work)


class _Lane:
    """A few threads. One tenant fills them, but has no more work than that in their queue."""

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "body")
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(threads))

    async def run(self, tenant: str, work: Callable[[], Outcome]) -> Outcome:
        async with self._turns[tenant]:
            return await asyncio.wrap_future(self._executor.submit(work))


def _handled(file: IO[bytes], handler: Callable[[Any], Outcome]) -> Outcome:
    try:
        return handler(_parsed(file))
    except RequestError as error:
        # Its frames and its cause hold the body, and would do so until the next garbage collection.
        error.__context__ = None
        raise error.with_traceback(None) from None


def _parsed(file: IO[bytes]) -> Any:
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    try:
        return parse_json(file.read().decode(encoding, "surrogatepass"))
    except TooManyValuesError as error:
        raise too_many_values(str(error)) from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None


async def handle_body(request: Request, tenant: str, handler: Callable[[Any], Outcome]) -> Outcome:
    """Calls `JsonBodies.handle` of the request's application."""
    bodies: JsonBodies = request.app.state.bodies
    return await bodies.handle(request, tenant, handler)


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
