"""`prefixq dispatcher`"""

import logging

from prefixq.allocator import return_large_blocks
from prefixq.cli import options
from prefixq.cli.failure import reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.metrics_port import MetricsPort
from prefixq.cli.webhook import WebhookOptions

log = logging.getLogger(__name__)


@with_groups
def dispatcher(
    storage: options.Storage,
    files: options.Files,
    metrics: MetricsPort,
    webhook_options: WebhookOptions,
    broker_url: options.BrokerUrl = options.DEFAULT_BROKER,
    lease_seconds: options.LeaseSeconds = options.DEFAULT_LEASE_SECONDS,
    retention: options.Retention = options.DEFAULT_RETENTION,
    log_format: options.LogFormat = options.Logs.json,
) -> None:
    """Tokenise submissions, write result files, and take jobs back from silent workers. It needs no weights."""
    from prefixq.api.outage_metrics import OutageMetrics
    from prefixq.store.models import SERVICE
    from prefixq_worker.dispatch.dispatcher import Dispatcher
    from prefixq_worker.distributed.broker import Broker
    from prefixq_worker.distributed.dispatcher_process import run_dispatcher

    return_large_blocks()
    with reporting_failures(log_format):
        webhook = webhook_options.parse()
        database = storage.open_database(lease_seconds=max(lease_seconds, 10))
        broker = Broker(broker_url, database)
        contents = files.open(storage)
        tasks = Dispatcher(database, contents, SERVICE, retention, lease_seconds, webhook)
        metrics.open(OutageMetrics({"files": contents.disk}, broker))
    log.info("ready")
    run_dispatcher(database, broker, tasks)
