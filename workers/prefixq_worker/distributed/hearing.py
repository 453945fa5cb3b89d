"""A consumer can go deaf without noticing: if Redis goes away during a task, the failed acknowledgement leaves it
connected to nothing. So each one sends itself messages, and connects again when they stop coming."""

from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps

ECHO = "prefixq.echo"
CHECK_SECONDS = 3
MOST_UNANSWERED = 2


def hearing_check(app: Celery, send_echo: Callable[[], None], when_idle: Callable[[], None]) -> type:
    unanswered = 0

    def hear() -> None:
        nonlocal unanswered
        unanswered = 0

    def check() -> None:
        nonlocal unanswered
        if unanswered >= MOST_UNANSWERED:
            raise ConnectionError("no message arrives")  # Celery's loop passes this on, and reconnects.
        unanswered += 1
        send_echo()
        when_idle()

    class HearingCheck(bootsteps.StartStopStep):  # type: ignore[misc]
        requires = ("celery.worker.consumer.tasks:Tasks",)
        timer = None

        def start(self, consumer: Any) -> None:
            self.stop(consumer)
            hear()
            self.timer = consumer.timer.call_repeatedly(CHECK_SECONDS, check)

        def stop(self, consumer: Any) -> None:
            if self.timer:
                self.timer.cancel()

    app.task(name=ECHO, lazy=False)(hear)
    return HearingCheck
