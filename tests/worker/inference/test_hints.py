"""Hints take the place of frequent polls. The polls that back them up are an hour apart, unless they are tested."""

import asyncio
import signal
import threading
from queue import SimpleQueue

import pytest

from prefixq.api import waiting
from prefixq.api.waiting import JobWaiter
from prefixq.store import jobs, results
from prefixq.store.folder import LocalFolder
from prefixq.store.idempotency import Idempotency
from prefixq.store.models import SERVICE
from prefixq_engine.settings import EngineSettings
from prefixq_worker.embedded.process import WorkerProcess
from prefixq_worker.embedded.service import Embedded
from prefixq_worker.inference import worker
from prefixq_worker.inference.model_info import describe
from prefixq_worker.inference.settings import WorkerSettings
from tests.support.engines import load
from tests.support.pipeline import Pipeline
from tests.support.processes import COMPLETIONS

HOUR = 3600


@pytest.fixture
def calm(queue, llama, monkeypatch):
    """A worker that gets hints, runs a long job, and has found its queue empty."""
    monkeypatch.setattr(worker, "CALM_POLL_SECONDS", HOUR)
    pipeline = Pipeline(queue, load(llama))
    queue.add_batch([[5, 6]], max_tokens=200, ignore_eos=True)
    pipeline.worker.hint_at_jobs()
    pipeline.rounds(5)
    return pipeline


def add_short_job(queue):
    queue.add_batch([[7, 8]], max_tokens=1)


def test_a_busy_worker_with_an_empty_queue_polls_when_it_gets_a_hint(calm, queue):
    add_short_job(queue)
    calm.rounds(5)
    assert queue.column("status")[1] == "queued"
    calm.worker.hint_at_jobs()
    calm.rounds(5)
    assert queue.column("status")[1] == "completed"


def test_a_hint_counts_even_if_an_earlier_poll_is_still_being_answered(calm, queue):
    calm.worker.hint_at_jobs()
    calm.engine_round()
    calm.worker.hint_at_jobs()
    calm.engine_round()
    calm.database_round()
    add_short_job(queue)  # The poll has just missed it.
    calm.rounds(5)
    assert queue.column("status")[1] == "completed"


def test_a_job_whose_hint_is_lost_starts_beside_the_running_one(calm, queue, monkeypatch):
    add_short_job(queue)
    monkeypatch.setattr(worker, "CALM_POLL_SECONDS", 0)
    calm.rounds(5)
    assert [status == "completed" for status in queue.column("status")] == [False, True]


def test_a_hint_that_is_sent_to_a_frozen_or_ended_process_does_not_wait():
    with WorkerProcess() as process:
        process.popen.send_signal(signal.SIGSTOP)
        hinting = threading.Thread(target=lambda: [process.hint_at_jobs() for _ in range(100_000)], daemon=True)
        hinting.start()
        hinting.join(60)
        assert not hinting.is_alive()
    process.hint_at_jobs()


def add_single_job(queue, model_pk):
    values = {"model_pk": model_pk, "url": COMPLETIONS, "body": {"model": "default", "prompt": "Hi"}, "priority": 0}
    return queue.do(jobs.receive, "default", Idempotency(), lambda *_: None, **values).pk


def test_the_embedded_worker_tells_of_a_single_job_once_its_result_can_be_read(queue, llama, tmp_path):
    path, model = describe(str(llama), "default", None, 4, None)
    settings = WorkerSettings(EngineSettings(64 << 20), checkpoints=None, lease_seconds=600, stall_seconds=600)
    statuses = SimpleQueue()
    contents = LocalFolder(tmp_path / "files", expendable=False)
    with Embedded(queue.database, contents, tmp_path, SERVICE, path, model, settings) as service:
        service.supervisor.watch_single_jobs(lambda: statuses.put(queue.column("status")))
        add_single_job(queue, service.model_pk)
        service.wake()
        assert statuses.get(timeout=120) == ["completed"]


@pytest.mark.parametrize("hint", ["after the first query", "before the wait", "lost"])
def test_a_wait_ends_with_its_job_whenever_the_hint_comes(queue, monkeypatch, hint):
    monkeypatch.setattr(waiting, "HINT_SECONDS", 0.01 if hint == "lost" else HOUR)
    waiter = JobWaiter(queue.database)
    waiter.hint()
    job_pk = add_single_job(queue, queue.model_pk)

    def end_job():
        queue.do(results.commit, {job_pk: results.CANCELLED})
        if hint != "lost":
            waiter.hint()

    async def wait():
        if hint == "before the wait":
            end_job()
            return await waiter.wait(job_pk, 60)
        ended = asyncio.create_task(waiter.wait(job_pk, 60))
        await asyncio.sleep(3 * waiting.POLL_SECONDS)
        await asyncio.to_thread(end_job)
        return await ended

    assert asyncio.run(wait()).status == "cancelled"
