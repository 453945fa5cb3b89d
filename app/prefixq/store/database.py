"""Connections, transactions and migrations."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, func, inspect, make_url, select, text
from sqlalchemy.exc import ArgumentError, DBAPIError

MIGRATION_LOCK = 0x70726566697871


class StoreError(Exception):
    """The database or the data folder cannot be used. The message names the cause and the fix."""


def default_url(data_dir: Path) -> str:
    return URL.create("sqlite", database=str(data_dir.absolute() / "prefixq.db")).render_as_string()


class Database:
    def __init__(self, url: str) -> None:
        try:
            parsed = make_url(url)
            self._sqlite = parsed.get_backend_name() == "sqlite"
            if self._sqlite and parsed.database in (None, "", ":memory:"):
                raise StoreError(
                    "--database-url names an in-memory database, which processes cannot share; give a file"
                )
            self._engine = create_engine(url, hide_parameters=True, max_overflow=-1, pool_pre_ping=not self._sqlite)
        except (ArgumentError, ImportError) as error:
            raise StoreError(f"--database-url cannot be used ({error}); give one like sqlite:///prefixq.db") from None
        if self._sqlite:
            self._lock_path = f"{parsed.database}.lock"
            event.listen(self._engine, "connect", _configure_sqlite)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self._engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """One transaction, committed when the block ends. Keep it short, and don't nest it: SQLite has one writer."""
        if not self._sqlite:
            with self._engine.begin() as connection:
                yield connection
            return
        # Writers queue at a file lock. That is fairer than SQLite's busy polling, and keeps them apart from each
        # other's WAL checkpoints, a race that has corrupted databases under older SQLite versions.
        with open(self._lock_path, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection

    def migrate(self) -> None:
        """Bring the schema up to date, in one transaction."""
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(migrations_folder()).replace("%", "%%"))
        with self._opening(), self.write() as connection:
            if not self._sqlite:
                connection.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
            if not self._is_current(connection):
                config.attributes["connection"] = connection
                command.upgrade(config, "head")

    def check_schema(self) -> None:
        with self._opening(), self.read() as connection:
            if not self._is_current(connection):
                raise StoreError(f"{self._engine.url} has no schema or an older one; run `prefixq migrate`")

    def _is_current(self, connection: Connection) -> bool:
        known = sorted(path.name[:4] for path in (migrations_folder() / "versions").glob("[0-9]*.py"))
        versioned = inspect(connection).has_table("alembic_version")
        version = connection.scalar(text("SELECT version_num FROM alembic_version")) if versioned else None
        if version not in (None, *known):
            raise StoreError(f"{self._engine.url} has a schema that this prefixq doesn't know; upgrade prefixq")
        return version == known[-1]

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, OSError) as error:
            reason = str(getattr(error, "orig", error)).splitlines()[0]
            raise StoreError(f"cannot open {self._engine.url} ({reason}); check --data-dir or --database-url") from None

    def close(self) -> None:
        self._engine.dispose()


def migrations_folder() -> Path:
    """Inside the package in a wheel; at the top of the checkout in an editable install."""
    package = Path(__file__).resolve().parents[1]
    return package / "migrations" if (package / "migrations").is_dir() else package.parents[1] / "migrations"


def _configure_sqlite(connection: Any, record: Any) -> None:
    connection.isolation_level = None  # `write` begins transactions itself.
    for pragma in ("busy_timeout = 60000", "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
