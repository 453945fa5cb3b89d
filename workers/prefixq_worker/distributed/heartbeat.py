"""Reconnects a Celery consumer that has stopped receiving messages without noticing.

If Redis goes away during a task, the failed acknowledgement leaves the consumer connected to nothing. So each consumer
sends itself a heartbeat message every few seconds, and connects again when they stop arriving.
"""

from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps

HEARTBEAT = "prefixq.echo"
INTERVAL_SECONDS = 3
MOST_MISSED = 2


def heartbeat_step(app: Celery, send_heartbeat: Callable[[], None], when_idle: Callable[[], None]) -> type:
    """Register the heartbeat's task, and return the consumer's bootstep. It calls `when_idle` with each beat."""
    missed = 0

    def reset() -> None:
        nonlocal missed
        missed = 0

    def beat() -> None:
        nonlocal missed
        if missed >= MOST_MISSED:
            raise ConnectionError("no message arrives")  # Celery's loop passes this on, and reconnects.
        missed += 1
        send_heartbeat()
        when_idle()

    class HeartbeatStep(bootsteps.StartStopStep):  # type: ignore[misc]
        requires = ("celery.worker.consumer.tasks:Tasks",)
        timer = None

        def start(self, consumer: Any) -> None:
            self.stop(consumer)
            reset()
            self.timer = consumer.timer.call_repeatedly(INTERVAL_SECONDS, beat)

        def stop(self, consumer: Any) -> None:
            if self.timer:
                self.timer.cancel()

    app.task(name=HEARTBEAT, lazy=False)(reset)
    return HeartbeatStep
