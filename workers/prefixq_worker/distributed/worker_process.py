"""`prefixq worker`: one model, loaded once, which runs its queued jobs whenever Celery wakes it."""

import logging
import os
import threading

from prefixq_worker.distributed.broker import RUN_JOBS, Broker
from prefixq_worker.inference.worker import BrokenDevice, Worker

log = logging.getLogger(__name__)

BROKEN_EXIT_STATUS = 3


def run_worker(broker: Broker, worker: Worker, model_pk: int) -> None:
    """Run until SIGTERM or SIGINT, and close the worker. Ends the process if the worker cannot go on."""
    stop = threading.Event()

    def run_jobs() -> None:
        try:
            worker.run(stop, until_idle=True)
        except Exception as error:  # Celery would log it and go on, with a worker that holds jobs and cannot run them.
            log.exception("this worker cannot go on, and hands its jobs back")
            try:
                worker.close(crashed=not isinstance(error, BrokenDevice))
            finally:
                os._exit(BROKEN_EXIT_STATUS)

    broker.app.task(name=RUN_JOBS, lazy=False)(run_jobs)
    broker.wake_workers(model_pk, 1)
    # The solo pool runs the task in this thread: a process must not fork once torch has started.
    # An idle worker also looks for jobs by itself: if its lease has run out, nobody knows of it to wake it.
    broker.consume(broker.model_queue(model_pk), stop, when_idle=run_jobs, pool_cls="solo", concurrency=1)
    worker.close()
