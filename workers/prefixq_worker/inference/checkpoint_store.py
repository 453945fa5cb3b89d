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
    """In bytes."""
    max_age: float = 30 * 86400
    """The seconds after its last use at which a checkpoint is removed."""
    least_tokens: int = 512
    """A prefix is stored only if that saves so many tokens."""
    inexact: bool = False
    """Also restore checkpoints of other numerics."""


class CheckpointStore:
    """The engine's `Store`, whose protocol documents the first five methods, and its upkeep."""

    def __init__(self, database: Database, settings: CheckpointSettings, model_name: str = "") -> None:
        self._database = database
        self._settings = settings
        self._model_name = model_name
        with database.read() as connection:
            own_url = f"{settings.url.rstrip('/')}/{checkpoints.installation_id(connection)}"
        self._folder = open_folder(own_url, expendable=True)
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
        store = self._identify(create=True)
        budget = self._settings.budget
        rows = [asdict(part) | {"bytes": size, "model": self._model_name} for part, size in sizes.items()]
        with self._database.write() as connection:
            checkpoints.lock(connection)
            missing = checkpoints.reference(connection, store, rows)
            evicted = checkpoints.evict(connection, store, budget)
            if evicted is None:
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
        except Exception:  # Its rows would otherwise count against the budget, and push whole checkpoints out.
            with self._database.write() as connection:
                checkpoints.lock(connection)
                abandoned = checkpoints.abandon(connection, store, missing)
            with suppress(OSError):
                self._delete(abandoned)
            raise
        with self._database.write() as connection:
            checkpoints.set_ready(connection, store, missing, True)

    def rows(self) -> Sequence[Record]:
        """Return the index's row of every part, also of those that are not ready."""
        store = self._identify()
        with self._database.read() as connection:
            return checkpoints.everything(connection, store)

    def remove(self, keys: Collection[str]) -> None:
        """Remove these parts' rows and objects. Call `rows` first, which identifies the store."""
        with self._database.write() as connection:
            checkpoints.lock(connection)
            checkpoints.remove(connection, self._id, keys)
        self.sweep()

    def destroy(self) -> None:
        """Remove every part, and the marker."""
        self.remove([row.key for row in self.rows()])
        self._folder.delete(MARKER)

    def sweep(self) -> None:
        """Remove what is too old or over the budget, and whatever a crash has left."""
        store = self._identify()
        if not store:
            return
        with self._database.write() as connection:
            checkpoints.lock(connection)
            checkpoints.expire(connection, store, self._settings.max_age)
            checkpoints.evict(connection, store, self._settings.budget)
        # Listed before the rows are read, so that an object which is being written has its row.
        matches = map(OBJECT.fullmatch, self._folder.names())
        present = {match[1] for match in matches if match}
        self._delete(present - {row.key for row in self.rows()})
        self._folder.delete_partial(time.time() - PARTIAL_SECONDS)

    def keep_sweeping(self) -> None:
        """Sweep now and then, in a new thread. Workers do this, since the folder may exist on their host alone."""

        def forever() -> None:
            while True:
                try:
                    self.sweep()
                except Exception as error:
                    log.warning("the checkpoints could not be swept (%s)", error)
                time.sleep(min(SWEEP_SECONDS, max(1, self._settings.max_age / 4)))

        threading.Thread(target=forever, daemon=True).start()

    def _identify(self, *, create: bool = False) -> str:
        """Return the store's id, which comes from a marker in the folder, or "" if there is no marker yet.

        The URL cannot serve as the id: on several hosts, one path may be a shared folder or a folder on each.
        """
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
    """Yield the parts of each checkpoint that can be restored, from its resume object back to its first block."""
    ready = {row.key: row for row in rows if row.ready}
    for row in rows:
        if not (row.resumes and row.ready):
            continue
        chain = [row]
        while chain[-1].start > 0 and chain[-1].parent in ready:
            chain.append(ready[chain[-1].parent])
        if chain[-1].start == 0:
            yield chain


def _name(key: str) -> str:
    return f"{key}.safetensors"
