"""`prefixq worker`: one model, loaded once, which drains its queue whenever Celery calls."""

import logging
import os
import threading

from prefixq_worker.distributed.broker import DRAIN, Broker
from prefixq_worker.inference.drain import BrokenDevice, Drain

log = logging.getLogger(__name__)

BROKEN = 3


def run_worker(broker: Broker, drain: Drain, model_pk: int) -> None:
    stop = threading.Event()

    def task() -> None:
        try:
            drain.run(stop, until_idle=True)
        except Exception as error:  # Celery would log it and go on, with a worker that holds jobs and cannot run them.
            log.exception("this worker cannot go on, and hands its jobs back")
            try:
                drain.close(crashed=not isinstance(error, BrokenDevice))
            finally:
                os._exit(BROKEN)

    broker.app.task(name=DRAIN, lazy=False)(task)
    broker.wake_workers(model_pk, 1)
    # The solo pool runs the task in this thread: a process must not fork once torch has started.
    # An idle worker looks by itself too: if its lease has run out, nobody knows of it to wake it.
    broker.consume(broker.model_queue(model_pk), stop, when_idle=task, pool_cls="solo", concurrency=1)
    drain.close()
