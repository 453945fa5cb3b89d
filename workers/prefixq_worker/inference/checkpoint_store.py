"""The engine's checkpoint store: objects in a folder, and their index in the database."""

import hashlib
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from prefixq.store import checkpoints
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.folder import open_folder
from prefixq_engine.checkpoints.store import Content, Part, StoreFull
from prefixq_engine.machine import format_bytes

log = logging.getLogger(__name__)

MARKER = "store-id"
OBJECT = re.compile(r"([0-9a-f]{64})\.safetensors")
SWEEP_SECONDS = 3600
PARTIAL_SECONDS = 600


@dataclass(frozen=True)
class CheckpointSettings:
    url: str
    budget: int = 20 << 30
    max_age: float = 30 * 86400
    least_tokens: int = 512
    inexact: bool = False
    """Also restore checkpoints of other numerics."""


class CheckpointStore:
    def __init__(self, database: Database, settings: CheckpointSettings, model_name: str = "") -> None:
        self._database, self._settings, self._model_name = database, settings, model_name
        with database.read() as connection:
            own_part = f"{settings.url.rstrip('/')}/{checkpoints.installation_id(connection)}"
        self._folder = open_folder(own_part, expendable=True)
        self._id = ""

    def find(self, keys: Collection[str]) -> list[Part]:
        store = self._id or self._identify()
        with self._database.read() as connection:
            return [as_part(row) for row in checkpoints.find(connection, store, keys)]

    def touch(self, keys: Collection[str]) -> None:
        with self._database.write() as connection:
            checkpoints.touch(connection, self._id, keys)

    def read(self, part: Part) -> bytes:
        return self._folder.read(_name(part.key))

    def reject(self, parts: Sequence[Part]) -> None:
        with self._database.write() as connection:
            checkpoints.set_ready(connection, self._id, [part.key for part in parts], False)

    def write(self, sizes: dict[Part, int], content: Callable[[Part], Content]) -> None:
        store, budget = self._identify(create=True), self._settings.budget
        rows = [asdict(part) | {"bytes": size, "model": self._model_name} for part, size in sizes.items()]
        with self._database.write() as connection:
            checkpoints.lock(connection)
            missing = checkpoints.reference(connection, store, rows)
            if (evicted := checkpoints.evict(connection, store, budget)) is None:
                raise StoreFull(f"the store's {format_bytes(budget)} are in use; raise --checkpoint-size")
        touched = time.monotonic()
        try:
            self._delete(evicted)
            for part in sizes:
                if part.key in missing:
                    self._folder.write(_name(part.key), content(part))
                if time.monotonic() > touched + checkpoints.GRACE_SECONDS / 4:
                    self.touch([each.key for each in sizes if each.resumes])
                    touched = time.monotonic()
        except Exception:  # Or its rows would count against the budget, and push whole checkpoints out.
            with self._database.write() as connection:
                checkpoints.lock(connection)
                abandoned = checkpoints.abandon(connection, store, missing)
            with suppress(OSError):
                self._delete(abandoned)
            raise
        with self._database.write() as connection:
            checkpoints.set_ready(connection, store, missing, True)

    def rows(self) -> Sequence[Record]:
        store = self._identify()
        with self._database.read() as connection:
            return checkpoints.everything(connection, store)

    def remove(self, keys: Collection[str]) -> None:
        with self._database.write() as connection:
            checkpoints.lock(connection)
            checkpoints.remove(connection, self._id, keys)
        self.sweep()

    def destroy(self) -> None:
        self.remove([row.key for row in self.rows()])
        self._folder.delete(MARKER)

    def sweep(self) -> None:
        """Remove what is too old or over the budget, and whatever a crash has left."""
        if not (store := self._identify()):
            return
        with self._database.write() as connection:
            checkpoints.lock(connection)
            checkpoints.expire(connection, store, self._settings.max_age)
            checkpoints.evict(connection, store, self._settings.budget)
        # Listed before the rows are read, so that an object which is being written has its row.
        present = {found[1] for name in self._folder.names() if (found := OBJECT.fullmatch(name))}
        self._delete(present - {row.key for row in self.rows()})
        self._folder.delete_partial(time.time() - PARTIAL_SECONDS)

    def keep_sweeping(self) -> None:
        """In a thread. The worker does it, since the folder may be on its host alone."""

        def forever() -> None:
            while True:
                try:
                    self.sweep()
                except Exception as error:
                    log.warning("the checkpoints could not be swept (%s)", error)
                time.sleep(min(SWEEP_SECONDS, max(1, self._settings.max_age / 4)))

        threading.Thread(target=forever, daemon=True).start()

    def _identify(self, *, create: bool = False) -> str:
        """Hosts may mean one folder by a path, or each its own. A marker in the folder tells which. Empty if none."""
        marker = b""
        with suppress(FileNotFoundError):
            marker = self._folder.read(MARKER)
        if create and not marker:
            self._folder.write(MARKER, [f"{secrets.token_hex(16)}\n".encode()])
            marker = self._folder.read(MARKER)
        self._id = hashlib.sha256(marker).hexdigest()[:16] if marker else ""
        return self._id

    def _delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._folder.delete(_name(key))


def as_part(row: Record) -> Part:
    return Part(row.key, row.parent, row.start, row.stop, row.resumes)


def whole_checkpoints(rows: Sequence[Record]) -> Iterator[list[Record]]:
    """Each one's parts, from its resume object back to its first block."""
    ready = {row.key: row for row in rows if row.ready}
    for row in rows:
        chain = [row]
        while row.resumes and chain[-1].start and chain[-1].parent in ready:
            chain.append(ready[chain[-1].parent])
        if row.resumes and row.ready and not chain[-1].start:
            yield chain


def _name(key: str) -> str:
    return f"{key}.safetensors"
