import math

import pytest

from prefixq_worker.dispatch import fairness, input_file, lines, single_jobs, task
from tests.store.conftest import database, empty_database, postgres_url, queue
from tests.support.dispatching import Site

__all__ = ["database", "empty_database", "postgres_url", "queue"]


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
