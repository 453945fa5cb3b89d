"""What the routes need from the process that hosts them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Protocol

from fastapi import Depends, Request

from prefixq.api.limits import Limits
from prefixq.api.outage_metrics import WatchedBroker
from prefixq.api.waiting import JobWaiter
from prefixq.store.database import Database
from prefixq.store.disk import Disk, temporary_folder_has_no_room
from prefixq.store.folder import Folder


class EmbeddedWorker(Protocol):
    """The worker that `prefixq serve` runs beside the API."""

    def ready(self) -> bool: ...

    def metrics(self) -> bytes: ...

    def watch_single_jobs(self, on_ended: Callable[[], None]) -> None: ...


@dataclass(frozen=True)
class Service:
    database: Database
    contents: Folder
    waiter: JobWaiter
    limits: Limits
    wake: Callable[[], None]
    """Called after a commit that leaves work for the dispatcher."""
    worker: EmbeddedWorker | None
    broker: WatchedBroker | None = None
    spool: Disk = field(default_factory=lambda: Disk(temporary_folder_has_no_room))
    """The disk that an upload or another large body is written to before it is checked."""

    @property
    def disks(self) -> dict[str, Disk]:
        """By the names that errors and metrics give them."""
        return {"database": self.database.disk, "files": self.contents.disk, "uploads": self.spool}


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]
