"""The embedded mode: the dispatcher's threads in this process, and one child process that polls for jobs."""

import fcntl
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prefixq.protocol.objects import system_fingerprint
from prefixq.store import dispatchers, leases, models
from prefixq.store.database import Database, StoreError
from prefixq.store.folder import Folder
from prefixq.store.models import SERVICE, ModelInfo
from prefixq_worker.dispatch.dispatcher import Dispatcher
from prefixq_worker.dispatch.poller import Poller
from prefixq_worker.dispatch.webhook import Webhook
from prefixq_worker.embedded.child import ChildSettings
from prefixq_worker.embedded.process import WorkerProcess
from prefixq_worker.embedded.supervisor import Supervisor
from prefixq_worker.inference.settings import WorkerSettings

log = logging.getLogger(__name__)


class Embedded:
    """Serves one scope of the database inside a `with` block. Other processes may serve other scopes meanwhile.

    Raises StoreError if the data folder cannot be used, or if another process serves the scope.
    """

    def __init__(
        self,
        database: Database,
        contents: Folder,
        data_dir: Path,
        scope: str,
        model_path: Path,
        model: ModelInfo,
        settings: WorkerSettings,
        retention_seconds: float | None = None,
        webhook: Webhook | None = None,
        started_ahead: WorkerProcess | None = None,
    ) -> None:
        self.database = database
        self.contents = contents
        self.scope = scope
        self._exit = ExitStack()
        try:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._exit.enter_context(only_process(data_dir, scope))
        except OSError as error:
            raise StoreError(f"cannot use {data_dir} ({error.strerror}); choose another --data-dir") from None
        self._exit.callback(database.close)
        with database.write() as connection:
            self.model_pk = models.publish(connection, scope, model)
            stranded = models.stranded(connection, scope)
        for name, fingerprint, count in stranded:
            message = "%d jobs wait for the earlier model %r (%s); serve it again or cancel them"
            log.warning(message, count, name, system_fingerprint(fingerprint))
        # We alone serve this scope, so any lease is left by a process that was killed. That is no job's fault.
        self._revoke_leases(crashed=False)
        # A dispatcher's lease, however, may be left because what it worked on killed that process.
        # A run has no other tenant to protect, and failing its batch would only keep it from being resumed.
        with database.write() as connection:
            for dispatcher_pk in dispatchers.of_scope(connection, scope):
                dispatchers.revoke(connection, dispatcher_pk, crashed=scope == SERVICE)

        dispatcher = Dispatcher(database, contents, scope, retention_seconds, webhook=webhook)
        self.dispatcher = dispatcher
        self._batches_settled = threading.Event()
        self._poller = Poller(
            self._prepare_jobs,
            self._advance_batches,
            dispatcher.renew,
            dispatcher.sweep,
            dispatcher.tidy,
            dispatcher.send_webhook,
        )
        child = ChildSettings(
            database_url=database.url,
            model_path=model_path,
            model_pk=self.model_pk,
            worker=settings,
            attended=scope != SERVICE,
        )
        self.supervisor = Supervisor(
            child,
            on_batch_ended=self.wake,
            on_crash=lambda: self._revoke_leases(crashed=True),
            started_ahead=started_ahead,
        )

    def __enter__(self) -> "Embedded":
        self.supervisor.start()
        self._poller.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit:
            self.stop()

    def wake(self) -> None:
        """Tell the dispatcher that a commit has left work for it."""
        self._poller.wake(self._prepare_jobs, self._advance_batches)

    def wait_for_dispatcher(self, seconds: float) -> bool:
        """Wait until the dispatcher runs out of work on batches, as it does after ending one. False means a timeout."""
        settled = self._batches_settled.wait(seconds)
        self._batches_settled.clear()
        return settled

    def stop(self) -> None:
        """Stop the dispatcher, and wait until the worker has ended. Safe to repeat."""
        self._poller.stop()
        self.dispatcher.stop()
        self.supervisor.stop()

    def _prepare_jobs(self) -> bool:
        more_is_due = self.dispatcher.prepare_jobs()
        if more_is_due:  # So it says after each slice.
            self.supervisor.hint_at_jobs()
        return more_is_due

    def _advance_batches(self) -> bool:
        more_is_due = self.dispatcher.advance_batches()
        if more_is_due:
            self.supervisor.hint_at_jobs()
        else:
            self._batches_settled.set()
        return more_is_due

    def _revoke_leases(self, *, crashed: bool) -> None:
        with self.database.write() as connection:
            for lease_pk in leases.of_scope(connection, self.scope):
                leases.revoke(connection, lease_pk, crashed=crashed)


def lock_path(data_dir: Path, scope: str) -> Path:
    """The file is there while a process serves the scope, and stays if that process is killed."""
    return data_dir / f"{scope or 'serve'}.lock"


@contextmanager
def only_process(data_dir: Path, scope: str) -> Iterator[None]:
    """Hold the scope's lock file. Raises StoreError if another process has it."""
    path = lock_path(data_dir, scope)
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
