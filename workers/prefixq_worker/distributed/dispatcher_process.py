"""`prefixq dispatcher`: runs the tasks that need no weights when Celery calls for them, and sweeps."""

import threading
from collections.abc import Callable

from prefixq.store import backlog, batches, overview
from prefixq.store.database import Database
from prefixq.store.models import SERVICE
from prefixq_worker.dispatch.dispatcher import Dispatcher
from prefixq_worker.dispatch.poller import Poller, attempt
from prefixq_worker.distributed.broker import ADVANCE_BATCHES, PREPARE_JOBS, Broker


def run_dispatcher(database: Database, broker: Broker, dispatcher: Dispatcher) -> None:
    """Run until SIGTERM or SIGINT."""
    stop = threading.Event()

    def wake_workers() -> bool:
        with database.read() as connection:
            for model_pk, idle in overview.idle_workers(connection):
                broker.wake_workers(model_pk, idle)
        return False

    def resend() -> bool:
        """Send a message for all work that remains, in case the first one was lost."""
        with database.read() as connection:
            if backlog.any_job(connection):
                broker.wake_dispatcher(PREPARE_JOBS)
            if batches.any_open(connection, SERVICE):
                broker.wake_dispatcher(ADVANCE_BATCHES)
        return wake_workers()

    def register(name: str, step: Callable[[], bool]) -> None:
        # One call runs and one waits. Any further one has nothing to add.
        admitted = threading.Semaphore(2)
        running = threading.Lock()

        def task() -> None:
            if not admitted.acquire(blocking=False):
                return
            with running:
                while not stop.is_set() and attempt(step):
                    attempt(wake_workers)
            admitted.release()

        broker.app.task(name=name, lazy=False)(task)

    register(PREPARE_JOBS, dispatcher.prepare_jobs)
    register(ADVANCE_BATCHES, dispatcher.advance_batches)
    Poller(dispatcher.renew, dispatcher.sweep, dispatcher.tidy, dispatcher.send_webhook, resend).start()
    try:
        broker.consume(broker.dispatcher_queue, stop, when_idle=lambda: None, pool_cls="threads", concurrency=6)
    finally:
        dispatcher.stop()
