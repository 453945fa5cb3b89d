import pytest

from prefixq.store.database import Database, default_url
from tests.support.queues import Queue


@pytest.fixture(scope="session")
def postgres_url(postgres):
    """One database for all these tests, since emptying it is much faster than making and removing another."""
    return postgres.new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def empty_database(request, tmp_path):
    if request.param == "sqlite":
        database = Database(default_url(tmp_path))
    else:
        database = Database(request.getfixturevalue("postgres_url"))
        with database.write() as connection:
            connection.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    yield database
    database.close()


@pytest.fixture
def database(empty_database):
    empty_database.migrate()
    return empty_database


@pytest.fixture
def queue(database):
    return Queue(database)
