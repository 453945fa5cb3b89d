import asyncio
import json
import tracemalloc

import pytest

from prefixq.api import limits
from prefixq.api.waiting import JobWaiter
from prefixq.protocol.errors import RequestError
from prefixq.store import batches, jobs, paging, results
from prefixq.store.idempotency import Idempotency
from prefixq.store.results import Result
from tests.support.processes import COMPLETIONS

PAGE_BYTES = 100_000
SIZES = [30_000] * 7 + [150_000] + [10] * 12 + [30_000] * 60


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(paging, "PAGE_BYTES", PAGE_BYTES)


def end_all(queue):
    ends = [Result("completed", 200, {"text": "x" * size}) for size in SIZES]
    queue.do(results.commit, dict(zip(queue.column("pk"), ends, strict=True)))


def follow(read, cursor, cursor_name):
    """Returns the length of each page's texts."""
    pages = []
    while not pages or pages[-1].has_more:
        pages.append(read(cursor))
        cursor = getattr(pages[-1][-1], cursor_name)
    return [[len(json.loads(bytes(row.response))["text"]) for row in page] for page in pages]


def check(pages, expected):
    assert [size for page in pages for size in page] == expected
    assert all(sum(page) <= PAGE_BYTES or len(page) == 1 for page in pages)
    assert max(map(len, pages)) == 10


@pytest.mark.parametrize(("read", "cursor_name"), [(results.since, "result_number"), (results.by_line, "line")])
def test_short_pages_give_every_result_once_and_leave_the_rest_in_the_database(queue, read, cursor_name):
    batch = queue.add_batch([[1]] * len(SIZES))
    end_all(queue)
    check(follow(lambda after: queue.do(read, batch.pk, after, 10), 0, cursor_name), SIZES)

    tracemalloc.start()
    queue.do(read, batch.pk, 0, 1000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * PAGE_BYTES


def test_the_list_of_jobs_and_what_waiters_read_are_bounded_in_bytes(queue):
    with queue.database.write() as connection:
        for _ in SIZES:
            values = {"model_pk": queue.model_pk, "url": COMPLETIONS, "body": {}}
            jobs.receive(connection, "default", Idempotency(), lambda *_: None, **values)
    end_all(queue)
    check(follow(lambda after: queue.do(jobs.page, "default", after, 10), None, "id"), SIZES[::-1])
    assert len(queue.do(jobs.ended, queue.column("pk")[-60:])) == 3


def test_a_tenant_has_a_limit_of_open_batches(queue, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_BATCHES", 2)
    admit = limits.Limits(file_bytes=1, queued_jobs=100, needs_key=False).admit_batch
    first, _ = (queue.add_batch([[1]], tenant="busy") for _ in range(2))
    with pytest.raises(RequestError, match="2 open batches") as refusal:
        queue.do(admit, "busy", 1)
    assert refusal.value.status == 429
    queue.do(admit, "other", 1)
    queue.do(batches.move, first.pk, "validating", "failed")
    queue.do(admit, "busy", 1)


def test_requests_that_are_cancelled_together_each_get_their_job_however_large_the_finished_ones(queue, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_BYTES", 1000)
    values = {"model_pk": queue.model_pk, "url": COMPLETIONS, "body": {"prompt": "Hi"}, "priority": 0}
    pks = [queue.do(jobs.receive, "default", Idempotency(), lambda *_: None, **values).pk for _ in range(3)]
    queue.do(results.commit, dict.fromkeys(pks[:2], Result("completed", 200, {"text": "x" * 1000})))
    waiter = JobWaiter(queue.database)

    async def cancel_all():
        return await asyncio.gather(*map(waiter.cancel, pks))

    assert [job.status for job in asyncio.run(cancel_all())] == ["completed", "completed", "cancelled"]
