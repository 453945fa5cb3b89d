"""The embedded worker's process, which the `supervisor` starts. It loads the model and polls for jobs.

Over one socket it receives its `ChildSettings` and answers requests for metrics. Over another it reports events.
Over a third it gets hints that jobs have been queued.
"""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from prefixq.logs import configure_logs
from prefixq.store.database import Database
from prefixq_engine.errors import ModelError
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_worker.inference.settings import WorkerSettings
from prefixq_worker.inference.workload import Workload

log = logging.getLogger(__name__)

WORKLOAD_SECONDS = 0.2


@dataclass(frozen=True)
class ChildSettings:
    database_url: str
    model_path: Path
    model_pk: int
    worker: WorkerSettings
    attended: bool
    """Whether someone watches a progress bar in the parent. It then gets the workload, and writes the log."""


class ChildEvent(Enum):
    READY = auto()
    """Comes with the number of tokens that the cache holds."""
    FAILED = auto()
    """Comes with the reason. Another process would fail too."""
    BATCH_ENDED = auto()
    SINGLE_JOB_ENDED = auto()
    WRITING_CHECKPOINTS = auto()
    """Comes every second while a stopping worker still writes."""
    WORKLOAD = auto()
    LOG = auto()
    """Comes with a log record."""


class Parent:
    """The child's side of the sockets."""

    def __init__(self, requests: Connection, events: Connection, hints: socket.socket) -> None:
        self.settings: ChildSettings = requests.recv()
        self._requests = requests
        self._events = events
        self._hints = hints
        self._events_lock = threading.Lock()
        self._render_metrics: Callable[[], bytes] = lambda: b""
        self._next_workload_at = 0.0
        threading.Thread(target=self._answer_requests, daemon=True).start()

    def report(self, event: ChildEvent, detail: object = None) -> None:
        """Any thread may report."""
        with self._events_lock:
            self._events.send((event, detail))

    def report_workload(self, workload: Callable[[], Workload]) -> None:
        """Does so only if the parent wants it, and a few times a second."""
        if self.settings.attended and time.monotonic() >= self._next_workload_at:
            self._next_workload_at = time.monotonic() + WORKLOAD_SECONDS
            self.report(ChildEvent.WORKLOAD, workload())

    def serve_metrics(self, render: Callable[[], bytes]) -> None:
        self._render_metrics = render

    def pass_hints_to(self, on_hint: Callable[[], None]) -> None:
        """It is called in a thread of its own, once for all hints that have come."""
        threading.Thread(target=self._read_hints, args=(on_hint,), daemon=True).start()

    def _read_hints(self, on_hint: Callable[[], None]) -> None:
        with suppress(OSError):
            while self._hints.recv(4096):
                on_hint()

    def _answer_requests(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._requests.recv()
                self._requests.send(self._render_metrics())
        os._exit(1)  # The parent was killed. An orphan would compete with the next run for its jobs and cores.


class _ToParent(QueueHandler):
    """Its base makes a record fit to be pickled. The queue is the parent's socket."""

    def __init__(self, parent: Parent) -> None:
        super().__init__(SimpleQueue())
        self._parent = parent

    def enqueue(self, record: logging.LogRecord) -> None:
        self._parent.report(ChildEvent.LOG, record)


def main() -> None:
    """Run until SIGTERM. The command line has the descriptors of the three sockets."""
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    # Only this process loads torch. The parent may still be working out the settings.
    from prefixq_worker.inference.worker import BrokenDevice, start_engine, start_worker

    gc.freeze()
    gc.enable()  # `process.PROGRAM` has turned it off for the imports.
    requests, events, hints = map(int, sys.argv[1:])
    try:
        parent = Parent(Connection(requests), Connection(events), socket.socket(fileno=hints))
    except EOFError:  # The parent was killed.
        return
    settings = parent.settings
    configure_logs(settings.worker.json_logs)
    if settings.attended:
        logging.root.handlers = [_ToParent(parent)]

    try:
        engine = start_engine(read_gguf(settings.model_path), settings.worker)
    except ModelError as error:
        parent.report(ChildEvent.FAILED, str(error))
        return
    database = Database(settings.database_url, settings.worker.lease_seconds)
    worker = start_worker(
        database,
        engine,
        settings.model_pk,
        settings.worker,
        on_batch_ended=lambda: parent.report(ChildEvent.BATCH_ENDED),
        on_single_job_ended=lambda: parent.report(ChildEvent.SINGLE_JOB_ENDED),
    )
    parent.pass_hints_to(worker.hint_at_jobs)
    parent.serve_metrics(worker.metrics.exposition)
    parent.report(ChildEvent.READY, engine.capacity)

    crashed = False
    try:
        worker.run(stop, after_round=lambda: parent.report_workload(worker.workload))
    except BrokenDevice as error:
        parent.report(ChildEvent.FAILED, str(error))
    except Exception:
        log.exception("this worker cannot go on, and hands its jobs back")
        crashed = True
    worker.close(lambda: parent.report(ChildEvent.WRITING_CHECKPOINTS), crashed=crashed)
    os._exit(int(crashed))  # All is committed, and tearing torch down takes a second.
