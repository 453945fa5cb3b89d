"""Connections, transactions and migrations."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, inspect, make_url, select, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from prefixq.store.disk import Disk, has_no_room, is_disk_full
from prefixq.store.reserve import Reserve

LARGE_PARAMETER_BYTES = 4 << 20


class StoreError(Exception):
    """The database or the data folder cannot be used. The message names the cause and the fix."""


def default_url(data_dir: Path) -> str:
    return URL.create("sqlite", database=str(data_dir.absolute() / "prefixq.db")).render_as_string()


class Database:
    """A pool of connections to SQLite or Postgres. Any thread may use it."""

    def __init__(self, url: str, lease_seconds: float = 60) -> None:
        """Raises StoreError for a URL that cannot be used. It does not connect yet.

        Postgres ends a transaction that stands idle for half of `lease_seconds`, so a frozen process keeps no lock.
        """
        self.url = url
        try:
            parsed = make_url(url)
            if parsed.drivername in ("postgres", "postgresql"):
                parsed = parsed.set(drivername="postgresql+psycopg")
            if parsed.get_backend_name() not in ("sqlite", "postgresql"):
                raise ArgumentError("only Postgres and SQLite are supported")
            self._sqlite = parsed.get_backend_name() == "sqlite"
            if self._sqlite and parsed.database in (None, "", ":memory:"):
                raise StoreError(
                    "--database-url names an in-memory database, which processes cannot share; give a file"
                )
            self._engine = _sqlite_engine(parsed) if self._sqlite else _postgres_engine(parsed, lease_seconds)
        except (ArgumentError, ImportError, ValueError) as error:
            fix = "give one like postgresql://user:password@host/prefixq or sqlite:///prefixq.db"
            raise StoreError(f"--database-url cannot be used ({error}); {fix}") from None
        if self._sqlite:
            self._lock_path = f"{parsed.database}.lock"
            self._reserve = Reserve(Path(f"{parsed.database}.reserve"))
            self.disk = Disk(lambda: has_no_room(Path(self._lock_path)))
        else:
            self.disk = Disk(self._postgres_has_no_room)
        event.listen(self._engine, "after_cursor_execute", _close_if_large)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Give a connection without a transaction. Each query sees what is committed by then, and blocks nobody."""
        with self._engine.connect() as connection:
            yield connection if self._sqlite else connection.execution_options(isolation_level="AUTOCOMMIT")

    @contextmanager
    def write(self, *, use_reserve: bool = False) -> Iterator[Connection]:
        """One transaction, committed when the block ends. Keep it short, and don't nest it: SQLite has one writer.

        With `use_reserve`, a small transaction that frees space succeeds although SQLite's disk is full.
        """
        if not self._sqlite:
            with self.disk.writing(), self._engine.begin() as connection:
                yield connection
            return
        with self.disk.writing(), self._write_lock():
            if use_reserve:
                self._reuse_log()
            with self._reserve.released() if use_reserve else nullcontext(), self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection

    def migrate(self) -> None:
        """Bring the schema up to date, in one transaction."""
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(migrations_folder()).replace("%", "%%"))
        with self._opening(), self.write() as connection:
            advisory_lock(connection, "migrate")
            if not self._is_current(connection):
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
            if self._sqlite:
                self._reserve.fill()

    def check_schema(self) -> None:
        """Raises StoreError unless the schema is exactly this version's."""
        with self._opening(), self.read() as connection:
            if not self._is_current(connection):
                raise StoreError(f"{self._engine.url} has no schema or an older one; run `prefixq migrate`")

    @contextmanager
    def _write_lock(self) -> Iterator[None]:
        """Queue SQLite's writers at a file lock.

        That is fairer than its busy polling, and keeps them apart from each other's WAL checkpoints, a race that has
        corrupted databases under older SQLite versions.
        """
        with open(self._lock_path, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _reuse_log(self) -> None:
        """Try to move SQLite's log into the database, so that the next write starts it over and needs no new room."""
        with suppress(DBAPIError), self.read() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()

    def _postgres_has_no_room(self) -> bool:
        """Postgres does not tell its free space, so have it write a temporary file of about 140 kB."""
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql("SET LOCAL work_mem = '64kB'")
                connection.exec_driver_sql("SELECT count(*) FROM generate_series(1, 10000)")
        except DBAPIError as error:
            return is_disk_full(error)
        return False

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
            reason = failure_reason(error)
            fix = (
                "its disk is full, so free some space" if is_disk_full(error) else "check --data-dir or --database-url"
            )
            raise StoreError(f"cannot open {self._engine.url} ({reason}); {fix}") from None

    def close(self) -> None:
        self._engine.dispose()


def advisory_lock(connection: Connection, name: str) -> None:
    """Wait for other transactions that hold this name, and hold it until this one ends. SQLite needs no lock."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(func.hashtextextended(f"prefixq {name}", 0))))


def failure_reason(error: Exception) -> str:
    """Return the first line of an error's message. For a failed query it is the driver's, without the SQL."""
    return str(getattr(error, "orig", error)).partition("\n")[0] or repr(error)


def migrations_folder() -> Path:
    """Return the folder, which is inside the package in a wheel, and at the top of a checkout otherwise."""
    package = Path(__file__).resolve().parents[1]
    return package / "migrations" if (package / "migrations").is_dir() else package.parents[1] / "migrations"


def _postgres_engine(url: URL, lease_seconds: float) -> Engine:
    from prefixq.store import postgres  # Users of SQLite need not wait for psycopg to load.

    engine = create_engine(url, hide_parameters=True, **postgres.ENGINE_OPTIONS)
    event.listen(engine, "connect", lambda connection, _: postgres.configure(connection, lease_seconds))
    return engine


def _sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, hide_parameters=True, max_overflow=-1)
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _close_if_large(connection: Connection, cursor: Any, statement: str, parameters: Any, *_: Any) -> None:
    """Keep a connection that has carried a large value out of the pool, since both drivers would hold that memory."""
    values = parameters.values() if isinstance(parameters, dict) else parameters
    unwrapped = (getattr(value, "obj", value) for value in values)  # Each driver wraps bytes.
    if any(isinstance(value, str | bytes) and len(value) > LARGE_PARAMETER_BYTES for value in unwrapped):
        connection.detach()


def _configure_sqlite(connection: Any, record: Any) -> None:
    connection.isolation_level = None  # `write` begins transactions itself.
    for pragma in ("busy_timeout = 60000", "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
