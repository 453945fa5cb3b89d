import pytest

from prefixq.store.database import Database, default_url
from tests.support.queues import Queue


@pytest.fixture(params=["sqlite", "postgres"])
def empty_database(request, tmp_path):
    on_postgres = request.param == "postgres"
    database = Database(request.getfixturevalue("postgres").new_database() if on_postgres else default_url(tmp_path))
    yield database
    database.close()


@pytest.fixture
def database(empty_database):
    empty_database.migrate()
    return empty_database


@pytest.fixture
def queue(database):
    return Queue(database)
