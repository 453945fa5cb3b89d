"""Our settings hold for every query, directly and behind a real PgBouncer, and reach none of its other clients."""

import socket
from contextlib import ExitStack, closing

import psycopg
import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from prefixq.store.database import Database
from tests.support.processes import until
from tests.support.queues import Queue
from tests.support.servers import PgBouncer

SESSIONS = 2
SETTINGS = "SELECT name, setting FROM pg_settings WHERE source = 'session' AND name !~ '^transaction'"
OURS = {
    "idle_in_transaction_session_timeout": "30000",
    "tcp_user_timeout": "30000",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
}


@pytest.fixture(scope="module")
def pooled_url(postgres):
    with PgBouncer(postgres, SESSIONS) as pgbouncer:
        yield pgbouncer.new_database()


@pytest.fixture
def pooled(pooled_url):
    with closing(Database(pooled_url)) as database:
        yield database


def settings(connection):
    return dict(connection.execute(text(SETTINGS)).all())


def settings_of_other_clients(url):
    """Open a transaction in each of the pooler's sessions at once, and return what is set there."""
    with ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url.replace("+psycopg", ""))) for _ in range(SESSIONS)]
        return [client.execute(SETTINGS).fetchall() for client in clients]


def test_behind_pgbouncer_no_setting_is_missing_in_any_session_and_none_leaks(pooled, pooled_url):
    assert settings_of_other_clients(pooled_url) == [[]] * SESSIONS
    for opening in (pooled.read, pooled.write):
        with opening() as connection:
            assert settings(connection) == OURS
    # While one of our transactions holds a session, the others are served by another.
    with pooled.write() as holder:
        assert settings(holder) == OURS
        for opening in (pooled.read, pooled.write):
            with opening() as connection:
                assert settings(connection) == OURS
    assert settings_of_other_clients(pooled_url) == [[]] * SESSIONS


def test_a_reader_holds_no_session_between_its_queries_even_after_an_error(pooled, pooled_url):
    with pooled.read() as connection:
        assert settings(connection) == OURS
        with pytest.raises(DBAPIError, match="division by zero"):
            connection.execute(text("SELECT 1 / 0"))
        assert settings_of_other_clients(pooled_url) == [[]] * SESSIONS
        assert settings(connection) == OURS


def test_a_write_behind_pgbouncer_is_one_transaction_from_its_first_statement(pooled):
    with pooled.write() as connection:
        connection.execute(text("CREATE TABLE seen (number integer, jit text DEFAULT current_setting('jit'))"))
    insert = text("INSERT INTO seen (number) VALUES (:number)")
    with pooled.write() as connection:
        connection.execute(insert, [{"number": 1}, {"number": 2}])
    with pooled.write() as connection:
        connection.execute(insert, {"number": 3})
        connection.rollback()
    with pooled.read() as connection:
        assert sorted(connection.execute(text("SELECT * FROM seen"))) == [(1, "off"), (2, "off")]


def test_a_transaction_that_stands_idle_behind_pgbouncer_loses_its_locks(pooled, pooled_url):
    def locked():
        with pooled.read() as connection:
            return not connection.scalar(text("SELECT pg_try_advisory_xact_lock(1)"))

    with closing(Database(pooled_url, lease_seconds=1)) as frozen, ExitStack() as transaction:
        transaction.enter_context(frozen.write()).execute(text("SELECT pg_advisory_xact_lock(1)"))
        until(lambda: not locked())
        with pytest.raises(DBAPIError):
            transaction.close()


def test_migrations_and_claims_work_behind_pgbouncer(pooled):
    pooled.migrate()
    pooled.check_schema()
    queue = Queue(pooled)
    queue.add_batch([[5, token] for token in range(12)])
    assert len(queue.claim(queue.lease())) == 12


def test_a_direct_connection_has_the_settings_and_sends_nothing_more_for_them(postgres_url, tmp_path):
    with closing(Database(postgres_url)) as database:
        for opening in (database.read, database.write):
            with opening() as connection, (tmp_path / "trace").open("w") as trace:
                wire = connection.connection.driver_connection.pgconn
                wire.trace(trace.fileno())
                assert settings(connection) == OURS
                wire.untrace()
            round_trips = (tmp_path / "trace").read_text().count("ReadyForQuery")
            assert round_trips == (1 if opening == database.read else 2)  # The second is BEGIN.


def test_a_connection_whose_packets_are_dropped_is_given_up_well_within_a_lease(postgres_url):
    with closing(Database(postgres_url, lease_seconds=60)) as database, database.read() as connection:
        descriptor = connection.connection.driver_connection.fileno()
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as tcp:
            assert 0 < tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) <= 10_000
            assert tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) < 10
            assert tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) < 10
