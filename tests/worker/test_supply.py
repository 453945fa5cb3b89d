import pytest
from sqlalchemy import update

from prefixq.store import models, schema
from prefixq.store.database import Database, default_url
from prefixq_worker.inference.supply import Supply
from tests.store.conftest import Queue
from tests.support.engines import load


@pytest.fixture
def queue(tmp_path):
    database = Database(default_url(tmp_path))
    database.migrate()
    yield Queue(database)
    database.close()


def add_jobs(queue, count, prompts, **options):
    queue.add_batch([[5] * prompts] * count)
    change = update(schema.jobs).values(options={"prompt_lengths": [1] * prompts, **options})
    queue.do(lambda connection: connection.execute(change))


def test_a_claim_is_bounded_by_its_answers_and_takes_at_least_one_job(queue):
    add_jobs(queue, 20, prompts=16, n=32)
    lease = queue.lease()
    assert [len(queue.claim(lease, size)) for size in (256, 1, 256)] == [4, 1, 4]


def test_jobs_stay_when_another_tenant_comes_though_they_have_many_prompts(queue, llama):
    add_jobs(queue, 3, prompts=200)
    supply = Supply(queue.database, load(llama), queue.do(models.get, queue.model_pk), 60)
    try:
        supply.top_up()
        queue.add_batch([[6]], tenant="other")
        supply.top_up()
        assert len(supply.jobs) == 3
    finally:
        supply.lease.end(crashed=False)
