"""`prefixq api`"""

import signal
import sys

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.listening import Listening


@with_groups
def api(
    listening: Listening,
    storage: options.Storage,
    files: options.Files,
    broker_url: options.BrokerUrl = options.DEFAULT_BROKER,
    log_format: options.LogFormat = options.Logs.json,
) -> None:
    """Serve the REST API alone. It needs a dispatcher and workers, and any number of it may run."""
    from prefixq_worker.distributed.broker import Broker

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has stopped.
    with reporting_failures(log_format):
        database = storage.open_database()
        contents = files.open(storage)
        broker = Broker(broker_url, database)
        with listening.open(database) as listener:
            server = listening.server(listener, database, contents, broker.wake_dispatcher, broker=broker)
            server.run([listener])
