"""The settings that prefixq's queries run under in Postgres, directly or behind a pooler.

On a direct connection they are set once, for the session. A pooler in transaction mode, such as PgBouncer, lends a
session for one transaction only, and then to its other clients. There they are set in each transaction, for that one.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import psycopg
from psycopg.pq import TransactionStatus

ENGINE_OPTIONS = {
    "pool_pre_ping": True,
    "max_overflow": 10,
    "connect_args": {
        # A connection whose packets are dropped is given up after 10 s. TCP's own pauses between its attempts double,
        # so that an outage of half a lease could otherwise hold a renewal up for all of it.
        "connect_timeout": 10,
        "keepalives_idle": 5,
        "keepalives_interval": 2,
        "tcp_user_timeout": 10_000,
        # A prepared statement may keep a plan that was made while the queue was empty, and belongs to one session.
        "prepare_threshold": None,
    },
}


def configure(connection: psycopg.Connection[Any], lease_seconds: float) -> None:
    """Make the settings hold for all that a new connection runs, and for no other client."""
    settings = _settings(lease_seconds)
    if _is_pooled(connection):
        connection.cursor_factory = _cursor_that_begins_with(_commands("LOCAL", settings))
    else:
        connection.execute(_commands("SESSION", settings))
    connection.commit()


def _settings(lease_seconds: float) -> dict[str, int | str]:
    return {
        "idle_in_transaction_session_timeout": round(lease_seconds / 2 * 1000),
        # A process that freezes while it reads a result is not idle, and only this timeout ends its transaction.
        "tcp_user_timeout": round(max(lease_seconds, 10) / 2 * 1000),
        # The queue fills and drains faster than its statistics follow, and each hot query has an index of its own.
        "enable_seqscan": "off",
        "enable_bitmapscan": "off",
        "enable_sort": "off",
        "jit": "off",
    }


def _commands(scope: str, settings: dict[str, int | str]) -> bytes:
    return "; ".join(f"SET {scope} {name} = {value}" for name, value in settings.items()).encode()


def _is_pooled(connection: psycopg.Connection[Any]) -> bool:
    """A pooler greets its client with a made-up process id, since it cannot know which session will serve it."""
    return connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,)


def _cursor_that_begins_with(commands: bytes) -> type[psycopg.Cursor[Any]]:
    """Return a class of cursors that run these commands first in each transaction.

    In autocommit, each statement gets a transaction of its own, so a reader holds no session between its queries.
    """

    class PooledCursor(psycopg.Cursor[Any]):
        def execute(self, *arguments: Any, **options: Any) -> Self:
            with self._with_settings():
                return super().execute(*arguments, **options)

        def executemany(self, *arguments: Any, **options: Any) -> None:
            with self._with_settings():
                super().executemany(*arguments, **options)

        @contextmanager
        def _with_settings(self) -> Iterator[None]:
            if self.connection.info.transaction_status != TransactionStatus.IDLE:
                yield
                return
            with self.connection.transaction() if self.connection.autocommit else nullcontext():
                psycopg.Cursor(self.connection).execute(commands)
                yield

    return PooledCursor
