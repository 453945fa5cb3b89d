"""How the server stops: every request that it has accepted gets an answer in JSON."""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prefixq.api.errors import error_response
from prefixq.api.waiting import JobWaiter
from prefixq.protocol.errors import RequestError

GRACE_SECONDS = 3
"""A request that is still under way so long after the signal to stop is cut off."""


def server_stopping() -> RequestError:
    message = "The server stopped before it had an answer. Send the request again."
    return RequestError(message, code="server_stopping", status=503)


class Server(uvicorn.Server):
    """Ends all waiting for jobs as soon as it begins to stop, so that those requests can answer in time."""

    def __init__(self, app: ASGIApp, waiter: JobWaiter) -> None:
        config = uvicorn.Config(
            AnswerWhenCutOff(app),
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)
        self._waiter = waiter

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._waiter.stop()
        await super().shutdown(sockets)


class AnswerWhenCutOff:
    """Middleware that sends a 503 for a request that the server cuts off, such as a slow upload."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = False

        async def send_and_note(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except asyncio.CancelledError:
            if answering or scope["type"] != "http":
                raise
            await error_response(server_stopping())(scope, receive, send)
