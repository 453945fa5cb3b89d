"""A batch's way through the real dispatcher, database and worker, with the simulated GPU in the engine."""

import json
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.scale import wiped
from benchmarks.simulated_card.card import Clock, SimulatedBackend, SimulatedGpu
from benchmarks.simulated_card.quick_meta import quick_meta_operations
from prefixq.store import batches, files, models
from prefixq.store.database import Database, default_url
from prefixq.store.folder import open_folder
from prefixq_engine.engine import Engine
from prefixq_engine.settings import EngineSettings
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_worker.dispatch.dispatcher import Dispatcher
from prefixq_worker.inference.checkpoint_store import CheckpointSettings
from prefixq_worker.inference.model_info import describe
from prefixq_worker.inference.settings import WorkerSettings
from prefixq_worker.inference.worker import start_worker

CACHE_MEMORY = 56 << 30
"""About what an H100 has left beside an 8B model in bfloat16."""
ORDINARY_TOKENS = range(300, 400)


@dataclass(frozen=True)
class Run:
    jobs: int
    seconds: float
    """From the worker's start until all results are committed."""
    steps: int
    graph_steps: int
    clock: Clock


class SimulatedService:
    def __init__(self, model: Path, database_url: str | None) -> None:
        """Each run wipes the Postgres database at `database_url`. Without one, it takes SQLite."""
        self._database_url = database_url
        self._gpu = SimulatedGpu()
        self._settings = EngineSettings(CACHE_MEMORY)
        self._model = model
        _, self._info = describe(str(model), "default", None, 16)

    def run(self, lines: Sequence[object], step_seconds: Callable[[int], float]) -> Run:
        """The batch is prepared before a new worker starts, as by a dispatcher on other cores."""
        backend = SimulatedBackend(self._gpu, ORDINARY_TOKENS)
        engine = Engine(read_gguf(self._model), self._settings, backend=backend)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            database = self._empty_database(folder)
            model_pk, batch_id = self._prepare(database, folder, lines)
            checkpoints = CheckpointSettings(str(folder / "checkpoints"))
            settings = WorkerSettings(self._settings, checkpoints, lease_seconds=60, stall_seconds=600)
            self._gpu.clock = Clock(step_seconds)

            start = time.monotonic()
            worker = start_worker(database, engine, model_pk, settings, on_batch_ended=lambda: None)
            with quick_meta_operations():
                worker.run(threading.Event(), until_idle=True)
            seconds = time.monotonic() - start

            worker.close()
            with database.read() as connection:
                completed = batches.get(connection, "default", batch_id).completed
            database.close()
        if completed != len(lines):
            raise SystemExit(f"only {completed} of {len(lines)} jobs were completed")
        return Run(len(lines), seconds, engine.steps, engine.graph_steps, self._gpu.clock)

    def _empty_database(self, folder: Path) -> Database:
        if self._database_url:
            return wiped(self._database_url)
        database = Database(default_url(folder))
        database.migrate()
        return database

    def _prepare(self, database: Database, folder: Path, lines: Sequence[object]) -> tuple[int, str]:
        """Returns the model's key and the batch's id."""
        (folder / "batch").write_text("".join(json.dumps(line) + "\n" for line in lines))
        with database.write() as connection:
            model_pk = models.publish(connection, models.SERVICE, self._info)
            files.add(connection, "batch", None, scope=models.SERVICE, filename="", purpose="batch", bytes=0)
            batch = batches.create(connection, models.SERVICE, "batch")
        dispatcher = Dispatcher(database, open_folder(str(folder)), models.SERVICE, None)
        while dispatcher.advance_batches():
            pass
        return model_pk, batch.id
