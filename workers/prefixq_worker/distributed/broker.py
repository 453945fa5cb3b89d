"""Celery's set-up. A message only says "there is work", so losing one, or all, costs time and never a job."""

import logging
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any

from celery import Celery, signals

from prefixq.store import checkpoints
from prefixq.store.database import Database
from prefixq_worker.distributed.broker_url import checked_broker_url
from prefixq_worker.distributed.broker_watch import BrokerWatch
from prefixq_worker.distributed.heartbeat import HEARTBEAT, heartbeat_step

log = logging.getLogger(__name__)

PREPARE_JOBS = "prefixq.prepare_jobs"
ADVANCE_BATCHES = "prefixq.advance_batches"
RUN_JOBS = "prefixq.drain"


class Broker:
    """Sends and receives the wake-ups of one database's processes. Wake a process only after the commit."""

    def __init__(self, url: str, database: Database) -> None:
        """Raises StoreError for a URL that cannot be used. A broker that is down is no error."""
        url = checked_broker_url(url)
        _ignore_celery_variables()
        with database.read() as connection:
            self._prefix = f"prefixq.{checkpoints.installation_id(connection)}"
        self.app = Celery("prefixq", broker=url, set_as_current=False)
        self.app.conf.update(
            # Acknowledged early, a long task is not delivered again when the visibility timeout passes.
            task_acks_late=False,
            task_ignore_result=True,
            task_publish_retry=False,
            worker_cancel_long_running_tasks_on_connection_loss=True,  # None is acknowledged late. It spares a warning.
            worker_prefetch_multiplier=1,
            worker_enable_remote_control=False,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,
            broker_transport_options={"socket_timeout": 5, "socket_connect_timeout": 5, "socket_keepalive": True},
        )
        self._due: dict[tuple[str, str], int] = {}
        """By task and queue: the number of messages that are still to be sent."""
        self._changed = threading.Condition()
        self._watch = BrokerWatch(self.app, f"{self._prefix}.probe")
        threading.Thread(target=self._publish, daemon=True).start()

    def is_up(self) -> bool:
        """Return whether the broker took a write from this process, a few seconds ago at most."""
        return self._watch.is_up()

    @property
    def dispatcher_queue(self) -> str:
        return f"{self._prefix}.dispatcher"

    def model_queue(self, model_pk: int) -> str:
        return f"{self._prefix}.model.{model_pk}"

    def wake_dispatcher(self, *tasks: str) -> None:
        for task in tasks or (PREPARE_JOBS, ADVANCE_BATCHES):
            self._send(task, self.dispatcher_queue, 1)

    def wake_workers(self, model_pk: int, count: int) -> None:
        self._send(RUN_JOBS, self.model_queue(model_pk), count)

    def consume(self, queue: str, stop: threading.Event, when_idle: Callable[[], None], **options: Any) -> None:
        """Run the queue's tasks until SIGTERM or SIGINT, which set `stop`. Calls `when_idle` every few seconds."""
        own_queue = f"{self._prefix}.echo.{secrets.token_hex(6)}"
        self.app.steps["consumer"].add(heartbeat_step(self.app, lambda: self._send(HEARTBEAT, own_queue, 1), when_idle))
        signals.setup_logging.connect(lambda **_: None, weak=False)  # Celery leaves logging alone if anyone listens.
        signals.worker_shutting_down.connect(lambda **_: stop.set(), weak=False)
        consumer = self.app.Worker(
            queues=[queue, own_queue],
            redirect_stdouts=False,
            quiet=True,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
            **options,
        )
        consumer.start()

    def _send(self, task: str, queue: str, count: int) -> None:
        """Queue `count` messages for the publishing thread, in place of equal ones that still wait. Never blocks."""
        with self._changed:
            self._due[task, queue] = count
            self._changed.notify()

    def _publish(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due)
                due = self._due
                self._due = {}
            try:
                for (task, queue), count in due.items():
                    for _ in range(count):
                        self.app.send_task(task, queue=queue)
            except Exception as error:  # The dispatcher sends them again while the work remains.
                self._watch.warn(error)


def _ignore_celery_variables() -> None:
    """Take Celery's variables out of this process's environment, since it lets them overrule its configuration."""
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        log.warning("%s is ignored; the broker is the one of --broker-url", name)
        del os.environ[name]
