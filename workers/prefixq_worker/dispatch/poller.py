"""Runs tasks in threads that poll."""

import logging
import threading
from collections.abc import Callable

from sqlalchemy.exc import DBAPIError

from prefixq.store.database import failure_reason

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class Poller:
    """Runs each task in a thread of its own: again at once if it returns True, and otherwise after a second."""

    def __init__(self, *tasks: Callable[[], bool]) -> None:
        self._tasks = {task: threading.Event() for task in tasks}
        self._stopping = False

    def start(self) -> None:
        for task, wake_up in self._tasks.items():
            threading.Thread(target=self._poll, args=(task, wake_up), daemon=True).start()

    def wake(self, *tasks: Callable[[], bool]) -> None:
        """Run these tasks without waiting for their next poll."""
        for task in tasks:
            self._tasks[task].set()

    def stop(self) -> None:
        """Start no more tasks. It does not wait for running ones, since each is safe to abandon at any point."""
        self._stopping = True

    def _poll(self, task: Callable[[], bool], wake_up: threading.Event) -> None:
        while not self._stopping:
            wake_up.clear()
            if not attempt(task):
                wake_up.wait(POLL_SECONDS)


def attempt(task: Callable[[], bool]) -> bool:
    """Return what the task returns. If it raises, log that and return False."""
    try:
        return task()
    except DBAPIError as error:
        log.warning("the database failed (%s); trying again", failure_reason(error))
    except Exception:
        log.exception("a background task failed, and will be tried again")
    return False
