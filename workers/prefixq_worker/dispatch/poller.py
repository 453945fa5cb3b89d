"""Runs tasks in threads that poll."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class Poller:
    def __init__(self, *tasks: Callable[[], bool]) -> None:
        """A task that returns True is run again at once."""
        self._tasks = {task: threading.Event() for task in tasks}
        self._stopping = False

    def start(self) -> None:
        for arguments in self._tasks.items():
            threading.Thread(target=self._poll, args=arguments, daemon=True).start()

    def wake(self, *tasks: Callable[[], bool]) -> None:
        """A hint that these have work. Without it, the next poll finds the work."""
        for task in tasks:
            self._tasks[task].set()

    def stop(self) -> None:
        """Waits for no long task: each is safe to abandon at any point."""
        self._stopping = True

    def _poll(self, task: Callable[[], bool], wake_up: threading.Event) -> None:
        while not self._stopping:
            wake_up.clear()
            if not attempt(task):
                wake_up.wait(POLL_SECONDS)


def attempt(task: Callable[[], bool]) -> bool:
    try:
        return task()
    except Exception as error:
        if database_error := getattr(error, "orig", None):
            log.warning("the database failed (%s); trying again", str(database_error).partition("\n")[0])
        else:
            log.exception("a background task failed, and will be tried again")
        return False
