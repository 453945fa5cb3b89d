"""The fixture `site`, on each kind of database, for the folders whose conftest.py imports it."""

import math

import pytest

from prefixq.store import schema
from prefixq.store.database import Database, default_url
from prefixq_worker.dispatch import fairness, input_file, lines, single_jobs, task
from tests.support.dispatching import Site
from tests.support.queues import Queue


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def shared_database(request, tmp_path_factory):
    """One of each kind for all these tests, since deleting its rows is much faster than migrating another."""
    if request.param == "sqlite":
        database = Database(default_url(tmp_path_factory.mktemp("dispatch")))
    else:
        database = Database(request.getfixturevalue("postgres").new_database())
    database.migrate()
    yield database
    database.close()


@pytest.fixture
def queue(shared_database):
    with shared_database.write() as connection:
        for table in reversed(schema.metadata.sorted_tables):
            if table is not schema.installation:
                connection.execute(table.delete())
        connection.execute(schema.installation.update().values(has_webhook=False))
    return Queue(shared_database)


@pytest.fixture
def site(queue, tmp_path, monkeypatch):
    """Its slices never end by the clock. One prepares 10 lines, or validates about 30."""
    monkeypatch.setattr(task, "SLICE_SECONDS", math.inf)
    monkeypatch.setattr(task, "SLICE_BYTES", 64 << 10)
    monkeypatch.setattr(lines, "SLICE_LINES", 10)
    monkeypatch.setattr(input_file, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(fairness, "PATIENCE_SECONDS", math.inf)
    monkeypatch.setattr(single_jobs, "PATIENCE_SECONDS", math.inf)
    site = Site(queue, tmp_path)
    yield site
    for dispatcher in site.dispatchers:
        dispatcher.stop()
