"""The embedded worker's process: loads the model and drains the queue. Started by `supervisor`.

Over one socket it receives its `ChildSettings` and answers requests for metrics. Over another it reports events.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from prefixq.logs import configure_logs
from prefixq.store.database import Database
from prefixq_engine.errors import ModelError
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_worker.inference.settings import WorkerSettings


@dataclass(frozen=True)
class ChildSettings:
    database_url: str
    model_path: Path
    model_pk: int
    worker: WorkerSettings


def main() -> None:
    requests, events = (Connection(int(descriptor)) for descriptor in sys.argv[1:])
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    settings: ChildSettings = requests.recv()
    configure_logs(settings.worker.json_logs)
    metrics: list[Callable[[], bytes]] = [bytes]
    threading.Thread(target=_answer_parent, args=(requests, metrics), daemon=True).start()

    # Only this process loads torch.
    from prefixq_worker.inference.drain import BrokenDevice, Drain, start_engine

    try:
        engine = start_engine(read_gguf(settings.model_path), settings.worker)
    except ModelError as error:
        events.send(("failed", str(error)))
        return
    database = Database(settings.database_url, settings.worker.lease_seconds)
    drain = Drain(database, engine, settings.model_pk, settings.worker, lambda: events.send(("batch", None)))
    metrics[0] = drain.metrics.exposition
    events.send(("ready", engine.capacity))
    try:
        drain.run(stop)
    except BrokenDevice as error:
        events.send(("failed", str(error)))
    drain.close(lambda: events.send(("writing", None)))
    os._exit(0)  # All is committed, and tearing torch down takes a second.


def _answer_parent(requests: Connection, metrics: list[Callable[[], bytes]]) -> None:
    with suppress(EOFError, OSError):
        while True:
            requests.recv()
            requests.send(metrics[0]())
    os._exit(1)  # The parent was killed. An orphan would compete with the next run for its jobs and cores.
