"""`prefixq serve`"""

import logging
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from prefixq.cli import options
from prefixq.cli.failure import fail, reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.listening import Listening
from prefixq.cli.webhook import WebhookOptions

if TYPE_CHECKING:
    import uvicorn

    from prefixq_worker.embedded.supervisor import Supervisor

log = logging.getLogger(__name__)


@with_groups
def serve(
    model: options.NamedModel,
    listening: Listening,
    storage: options.Storage,
    files: options.Files,
    working: options.Working,
    webhook_options: WebhookOptions,
    retention: options.Retention = options.DEFAULT_RETENTION,
    log_format: options.LogFormat = options.Logs.text,
) -> None:
    """Serve the REST API and the status page, with a worker for one model."""
    from prefixq.store.models import SERVICE
    from prefixq_worker.embedded.service import Embedded

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has stopped.
    with reporting_failures(log_format):
        webhook = webhook_options.parse()
        settings = working.settings(storage, log_format)
        contents = files.open(storage)
        path, model_info = working.describe(model, named=True)
        database = storage.open_database(migrate=True)
        with (
            listening.open(database) as listener,
            Embedded(
                database, contents, storage.folder, SERVICE, path, model_info, settings, retention, webhook
            ) as embedded,
        ):
            server = listening.server(listener, database, contents, embedded.wake, embedded.supervisor)
            threading.Thread(target=_watch_worker, args=(embedded.supervisor, server), daemon=True).start()
            server.run([listener])
    if embedded.supervisor.failure:
        fail(embedded.supervisor.failure)


def _watch_worker(supervisor: "Supervisor", server: "uvicorn.Server") -> None:
    """Logs each time a worker becomes ready, and stops the server once none can be started."""
    announced = False
    while not supervisor.failure:
        if supervisor.capacity and not announced:
            log.info("ready; the cache holds %s tokens", f"{supervisor.capacity:,}")
        announced = bool(supervisor.capacity)
        time.sleep(0.2)
    server.should_exit = True
