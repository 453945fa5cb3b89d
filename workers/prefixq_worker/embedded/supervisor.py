"""Keeps the embedded worker's process running, from the service's process."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from prefixq_worker.embedded.child import ChildEvent, ChildSettings
from prefixq_worker.embedded.process import WorkerProcess
from prefixq_worker.inference.workload import Workload

log = logging.getLogger(__name__)

STOP_SECONDS = 20
"""A stopping worker that gives no sign of life for so long is killed."""
RESTART_SECONDS = 1


class Supervisor:
    """Starts the worker's process, and another after each crash. The callbacks run in the supervisor's thread."""

    def __init__(
        self,
        settings: ChildSettings,
        on_batch_ended: Callable[[], None],
        on_crash: Callable[[], None],
        started_ahead: WorkerProcess | None = None,
    ) -> None:
        """If a process was `started_ahead`, that is the first worker."""
        self._started_ahead = started_ahead
        self._settings = settings
        self._on_batch_ended = on_batch_ended
        self._on_crash = on_crash
        self._on_single_job_ended: Callable[[], None] = lambda: None
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._child: WorkerProcess | None = None
        self._last_sign_of_life = 0.0
        self.capacity: int | None = None
        """The tokens that the worker's cache holds. None while no worker is ready."""
        self.failure: str | None = None
        """Why no worker can be started. Final."""
        self.workload = Workload()
        """The latest that an attended worker has reported."""

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """End the worker. One that is ready first finishes its step, gives its jobs back and writes its checkpoints."""
        with self._lock:
            self._stopping.set()
            child = self._child
        if child is None:
            return
        if self.ready():
            child.popen.terminate()
            self._last_sign_of_life = time.monotonic()
            while self._thread.is_alive() and time.monotonic() < self._last_sign_of_life + STOP_SECONDS:
                self._thread.join(1)
        child.popen.kill()
        self._thread.join()

    def ready(self) -> bool:
        return self.capacity is not None

    def hint_at_jobs(self) -> None:
        """Tell the worker that jobs may have been queued. It never waits."""
        if self._child is not None:
            self._child.hint_at_jobs()

    def watch_single_jobs(self, on_ended: Callable[[], None]) -> None:
        """It is called after the worker has committed the result of a job that belongs to no batch."""
        self._on_single_job_ended = on_ended

    def metrics(self) -> bytes:
        """Return the worker's metrics as text, or nothing if no worker is ready or answers."""
        with self._lock, suppress(EOFError, OSError):
            if self._child is not None and self.ready():
                requests = self._child.requests
                while requests.poll():  # A late answer to an earlier request.
                    requests.recv()
                requests.send("metrics")
                if requests.poll(STOP_SECONDS):
                    return bytes(requests.recv())
        return b""

    def _supervise(self) -> None:
        while True:
            status = self._run_child()
            was_ready = self.ready()
            self.capacity = None
            if self._stopping.is_set() or self.failure:
                return
            if not was_ready:
                hint = "; the system may have run out of memory" if status == -9 else ""
                self.failure = f"the worker ended with status {status} while loading the model{hint}"
                return
            log.error("the worker ended with status %s; starting another", status)
            try:
                self._on_crash()
            except Exception:
                log.exception("its jobs are queued again when their lease expires")
            self._stopping.wait(RESTART_SECONDS)

    def _run_child(self) -> int | None:
        """Start a worker and handle its events until it ends. Returns its exit status, or None when stopping."""
        with self._lock:
            if self._stopping.is_set():
                return None
            child = self._started_ahead or WorkerProcess()
            self._started_ahead = None
            self._child = child
        with suppress(EOFError, OSError), child.events:
            child.requests.send(self._settings)
            while True:
                event, detail = child.events.recv()
                if event is ChildEvent.READY:
                    self.capacity = detail
                elif event is ChildEvent.FAILED:
                    self.failure = detail
                elif event is ChildEvent.WRITING_CHECKPOINTS:
                    self._last_sign_of_life = time.monotonic()
                elif event is ChildEvent.WORKLOAD:
                    self.workload = detail
                elif event is ChildEvent.LOG:
                    _write_log(detail)
                elif event is ChildEvent.SINGLE_JOB_ENDED:
                    self._on_single_job_ended()
                else:
                    self._on_batch_ended()
        status = child.popen.wait()
        with self._lock:
            child.close()
        return status


def _write_log(record: logging.LogRecord) -> None:
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)
