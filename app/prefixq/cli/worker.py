"""`prefixq worker`"""

import logging
import os

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.metrics_port import MetricsPort

log = logging.getLogger(__name__)


@with_groups
def worker(
    model: options.NamedModel,
    storage: options.Storage,
    working: options.Working,
    metrics: MetricsPort,
    broker_url: options.BrokerUrl = options.DEFAULT_BROKER,
    log_format: options.LogFormat = options.Logs.json,
) -> None:
    """Run one model's jobs. It needs only the database, the broker and its model.

    Exit status 2: it could not start. 3: its device failed. 4: a step never ended.
    """
    from prefixq.api.outage_metrics import OutageMetrics
    from prefixq.store import models
    from prefixq_worker.distributed.broker import Broker

    with reporting_failures(log_format):
        database = storage.open_database(lease_seconds=working.lease_seconds)
        broker = Broker(broker_url, database)
        settings = working.settings(storage, log_format)
        path, model_info = working.describe(model, named=True)

        # These import torch, so they wait until the options have been found good.
        from prefixq_engine.weights.gguf_file import read_gguf
        from prefixq_worker.distributed.worker_process import run_worker
        from prefixq_worker.inference.worker import start_engine, start_worker

        engine = start_engine(read_gguf(path), settings)
        with database.write() as connection:  # Only now: a model that cannot load must not replace one that runs.
            model_pk = models.publish(connection, models.SERVICE, model_info, alone=False)
            if not models.get(connection, model_pk).current:
                log.warning(
                    "another file serves %r; this worker takes only the jobs pinned to its own", model_info.name
                )
        running = start_worker(database, engine, model_pk, settings, broker.wake_dispatcher)
        try:
            metrics.open(running.metrics, OutageMetrics({}, broker))
        except BaseException:
            running.close()
            raise
    log.info("ready with %r; the cache holds %s tokens", model_info.name, f"{engine.capacity:,}")
    run_worker(broker, running, model_pk)
    os._exit(0)  # All is committed, and a store that hangs must not keep the process.
