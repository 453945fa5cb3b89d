"""`prefixq serve`"""

import ipaddress
import logging
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from prefixq.cli import options
from prefixq.cli.failure import fail, reporting_failures

if TYPE_CHECKING:
    from prefixq_worker.embedded import Embedded

log = logging.getLogger(__name__)


@options.with_groups
def serve(
    storage: options.Storage,
    compute: options.Compute,
    lengths: options.Lengths,
    checkpointing: options.Checkpointing,
    model: Annotated[str, options.option("--model", options.MODEL_SPELLINGS, metavar="[NAME=]MODEL")],
    port: Annotated[int, options.option("--port", "0 takes any free port.", min=0, max=65535)] = 8000,
    host: Annotated[str, options.option("--host", "The address to listen on.")] = "127.0.0.1",
    lease_seconds: options.LeaseSeconds = options.DEFAULT_LEASE_SECONDS,
) -> None:
    """Serve the REST API, with a worker for one model."""
    from prefixq.store.models import SERVICE
    from prefixq_worker.embedded import Embedded, EmbeddedSettings
    from prefixq_worker.model_card import describe

    name, _, spelling = model.partition("=") if "=" in model and not Path(model).exists() else ("", "", model)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has stopped.
    with reporting_failures():
        settings = EmbeddedSettings(
            storage.folder, storage.database_url, lease_seconds, compute.settings(), checkpointing.settings(storage)
        )
        path, card = describe(spelling, name, lengths.context_length, lengths.default_max_tokens)
        with _listen(host, port) as listener, Embedded(settings, SERVICE, path, card) as embedded:
            log.info("loading %r; listening on http://%s:%d", card.name, host, listener.getsockname()[1])
            _run_api(embedded, listener)
    if embedded.supervisor.failure:
        fail(embedded.supervisor.failure)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        fail(f"cannot listen on {host}:{port} ({error.strerror}); choose another --port or --host")
    # asyncio sets this only on sockets that it made. Without it, every response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not ipaddress.ip_address(address[0]).is_loopback:
        log.warning("there is no authentication: whoever can reach this address can submit and read all jobs")
    return listener


def _run_api(embedded: "Embedded", listener: socket.socket) -> None:
    import uvicorn

    from prefixq.api.application import create_app
    from prefixq.api.service import Service
    from prefixq.api.waiting import JobWaiter

    supervisor = embedded.supervisor
    service = Service(
        database=embedded.database,
        contents=embedded.contents,
        waiter=JobWaiter(embedded.database),
        wake=embedded.dispatcher.wake,
        worker_ready=lambda: supervisor.capacity is not None,
        metrics=supervisor.metrics,
    )
    config = uvicorn.Config(
        create_app(service), log_config=None, access_log=False, timeout_keep_alive=75, timeout_graceful_shutdown=3
    )
    server = uvicorn.Server(config)

    def watch_worker() -> None:
        announced = False
        while not supervisor.failure:
            if supervisor.capacity and not announced:
                log.info("ready; the cache holds %s tokens", f"{supervisor.capacity:,}")
            announced = bool(supervisor.capacity)
            time.sleep(0.2)
        server.should_exit = True

    threading.Thread(target=watch_worker, daemon=True).start()
    server.run([listener])
