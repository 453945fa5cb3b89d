import pytest

from prefixq.store.database import Database, default_url
from tests.support.queues import Queue


@pytest.fixture
def queue(tmp_path):
    database = Database(default_url(tmp_path))
    database.migrate()
    yield Queue(database)
    database.close()
