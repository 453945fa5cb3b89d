"""The HTTP side of `serve` and `api`."""

import ipaddress
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from prefixq.allocator import return_large_blocks
from prefixq.cli.failure import fail
from prefixq.cli.options import option, size_option

if TYPE_CHECKING:
    import uvicorn

    from prefixq.api.outage_metrics import WatchedBroker
    from prefixq.api.service import EmbeddedWorker
    from prefixq.store.database import Database
    from prefixq.store.folder import Folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    port: Annotated[int, option("--port", "0 takes any free port.", min=0, max=65535)] = 8000
    host: Annotated[str, option("--host", "The address to listen on.")] = "127.0.0.1"
    allow_unauthenticated: Annotated[
        bool, option("--allow-unauthenticated", "Listen beyond loopback although no API key exists.")
    ] = False
    max_file_size: Annotated[int, size_option("--max-file-size", "Of an upload. [default: 16GiB]")] = 16 << 30
    max_queued_jobs: Annotated[int, option("--max-queued-jobs", "For each tenant.", min=1)] = 10_000_000

    def open(self, database: "Database") -> socket.socket:
        """Returns the listening socket. Ends the command if the port is taken, or a key is needed and none exists."""
        from prefixq.store import keys

        try:
            family, _, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            with database.read() as connection:
                if self._needs_key(str(address[0])) and not keys.any_exists(connection):
                    fail(
                        f"whoever can reach {self.host} could submit and read all jobs; "
                        "run `prefixq keys create` first, or give --allow-unauthenticated"
                    )
            listener = socket.create_server(address[:2], family=family, backlog=2048)
        except OSError as error:
            fail(f"cannot listen on {self.host}:{self.port} ({error.strerror}); choose another --port or --host")
        # asyncio sets this only on sockets that it made. Without it, every response waits 40 ms for a delayed ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        log.info("listening on http://%s:%d", self.host, listener.getsockname()[1])
        return listener

    def server(
        self,
        listener: socket.socket,
        database: "Database",
        contents: "Folder",
        wake: Callable[[], None],
        worker: "EmbeddedWorker | None" = None,
        broker: "WatchedBroker | None" = None,
    ) -> "uvicorn.Server":
        """Returns a server for the API, not yet running. `wake` tells the dispatcher that there is work."""
        from prefixq.api.application import create_app
        from prefixq.api.limits import Limits
        from prefixq.api.service import Service
        from prefixq.api.stopping import Server
        from prefixq.api.waiting import JobWaiter

        return_large_blocks()
        limits = Limits(
            file_bytes=self.max_file_size,
            queued_jobs=self.max_queued_jobs,
            needs_key=self._needs_key(listener.getsockname()[0]),
        )
        service = Service(
            database=database,
            contents=contents,
            waiter=JobWaiter(database),
            limits=limits,
            wake=wake,
            worker=worker,
            broker=broker,
        )
        if worker is not None:
            worker.watch_single_jobs(service.waiter.hint)
        return Server(create_app(service), service.waiter)

    def _needs_key(self, address: str) -> bool:
        return not self.allow_unauthenticated and not ipaddress.ip_address(address).is_loopback
