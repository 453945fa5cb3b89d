"""What the routes need from the process that hosts them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Protocol

from fastapi import Depends, Request

from prefixq.api.limits import Limits
from prefixq.api.waiting import JobWaiter
from prefixq.store.database import Database
from prefixq.store.folder import Folder


class EmbeddedWorker(Protocol):
    """The worker that `prefixq serve` runs beside the API."""

    def ready(self) -> bool: ...

    def metrics(self) -> bytes: ...


@dataclass(frozen=True)
class Service:
    database: Database
    contents: Folder
    waiter: JobWaiter
    limits: Limits
    wake: Callable[[], None]
    """Called after a commit that leaves work for the dispatcher."""
    worker: EmbeddedWorker | None


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]
