import numpy as np
import pytest

from prefixq.protocol.batch_file import Line
from prefixq.store import batches, claims, jobs, leases, models, prompts
from prefixq.store.database import Database, default_url


class Queue:
    def __init__(self, database):
        self.database = database
        self.model_pk = self.do(models.publish, "", models.ModelCard("m", "f", 4096, 16, {}))

    def do(self, function, *arguments, **options):
        with self.database.write() as connection:
            return function(connection, *arguments, **options)

    def add_batch(self, token_lists, tenant="default"):
        batch = self.do(batches.create, "", "file-x", tenant=tenant, model_pk=self.model_pk, total=len(token_lists))
        packed = [prompts.pack(np.array(tokens, "<i4").tobytes(), tenant, in_batch=True) for tokens in token_lists]
        self.do(batches.count_prepared, batch.pk, 0, len(packed))
        lines = [(Line(at, str(at), "url", None), jobs.Prepared(each, {})) for at, each in enumerate(packed, 1)]
        self.do(jobs.add_lines, batch, lines, held=True)
        self.do(jobs.release, batch.pk)
        return batch

    def lease(self, seconds=60):
        return self.do(leases.take, self.model_pk, seconds)

    def claim(self, lease, size=100, idle=True):
        return self.do(claims.claim, lease, self.model_pk, size, idle=idle).jobs


@pytest.fixture(params=["sqlite", "postgres"])
def empty_database(request, tmp_path):
    on_postgres = request.param == "postgres"
    return Database(request.getfixturevalue("postgres").new_database() if on_postgres else default_url(tmp_path))


@pytest.fixture
def database(empty_database):
    database = empty_database
    database.migrate()
    yield database
    database.close()


@pytest.fixture
def queue(database):
    return Queue(database)
