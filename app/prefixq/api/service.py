"""What the routes need from the process that hosts them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from prefixq.api.waiting import JobWaiter
from prefixq.store.database import Database
from prefixq.store.folder import Folder


@dataclass(frozen=True)
class Service:
    database: Database
    contents: Folder
    waiter: JobWaiter
    wake: Callable[[], None]
    """Called after a commit that leaves work for the dispatcher."""
    worker_ready: Callable[[], bool]
    metrics: Callable[[], bytes]


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
