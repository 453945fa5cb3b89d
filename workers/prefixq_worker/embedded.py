"""The embedded mode: the dispatcher's threads in this process, and one child process that polls for jobs."""

import fcntl
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prefixq.protocol.objects import system_fingerprint
from prefixq.store import leases, models
from prefixq.store.database import Database, StoreError, default_url
from prefixq.store.folder import open_folder
from prefixq.store.models import SERVICE, ModelCard
from prefixq_engine.settings import EngineSettings
from prefixq_worker.checkpoint_store import CheckpointSettings
from prefixq_worker.child import ChildSettings
from prefixq_worker.dispatcher import Dispatcher
from prefixq_worker.supervisor import Supervisor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbeddedSettings:
    data_dir: Path
    database_url: str | None
    lease_seconds: float
    engine: EngineSettings
    checkpoints: CheckpointSettings | None


class Embedded:
    """Serves one scope of the database. Other scopes may be served by other processes at the same time."""

    def __init__(self, settings: EmbeddedSettings, scope: str, model_path: Path, card: ModelCard) -> None:
        self.scope = scope
        self._exit = ExitStack()
        url = settings.database_url or default_url(settings.data_dir)
        try:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.contents = open_folder(str(settings.data_dir / "files"))
            self._exit.enter_context(_only_process(settings.data_dir, scope))
        except OSError as error:
            raise StoreError(f"cannot use {settings.data_dir} ({error.strerror}); choose another --data-dir") from None
        self.contents.delete_partial(time.time() - 86400)
        self.database = Database(url)
        self._exit.callback(self.database.close)
        self.database.migrate()
        with self.database.write() as connection:
            self.model_pk = models.publish(connection, scope, card)
            stranded = models.stranded(connection, scope)
        for name, fingerprint, count in stranded:
            message = "%d jobs wait for the earlier model %r (%s); serve it again or cancel them"
            log.warning(message, count, name, system_fingerprint(fingerprint))
        # We alone serve this scope, so any lease is left by a process that was killed. That is no job's fault.
        self._revoke_leases(crashed=False)

        self.dispatcher = Dispatcher(self.database, self.contents, scope)
        child = ChildSettings(
            url, model_path, self.model_pk, settings.lease_seconds, settings.engine, settings.checkpoints
        )
        self.supervisor = Supervisor(child, self.dispatcher.wake, lambda: self._revoke_leases(crashed=True))

    def __enter__(self) -> "Embedded":
        self.supervisor.start()
        self.dispatcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit:
            self.stop()

    def stop(self) -> None:
        self.dispatcher.stop()
        self.supervisor.stop()

    def _revoke_leases(self, *, crashed: bool) -> None:
        with self.database.write() as connection:
            for lease_pk in leases.of_scope(connection, self.scope):
                leases.revoke(connection, lease_pk, crashed=crashed)


@contextmanager
def _only_process(data_dir: Path, scope: str) -> Iterator[None]:
    path = data_dir / f"{scope or 'serve'}.lock"
    with path.open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if scope == SERVICE:
                raise StoreError(
                    f"another `prefixq serve` uses {data_dir}; stop it or choose another --data-dir"
                ) from None
            raise StoreError("the same run is in progress in another process; wait for it or stop it") from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
