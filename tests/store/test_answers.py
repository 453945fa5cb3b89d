"""Stored answers and duplicates, with real workers on SQLite and Postgres."""

import threading
from collections import Counter

import pytest
from sqlalchemy import func, select, update

from prefixq.store import answers, batches, duplicates, jobs, leases, models, results, schema
from prefixq_worker.inference import answer_reuse
from tests.support.engines import load
from tests.support.pipeline import Pipeline

REUSE = {"reuse_answers": True, "temperature": 0, "ignore_eos": True, "max_tokens": 5}
PROMPT = [5, 6, 7]


@pytest.fixture(autouse=True)
def _tidy_at_every_poll(monkeypatch):
    monkeypatch.setattr(answer_reuse, "TIDY_SECONDS", 0)


@pytest.fixture
def pipeline(queue, llama):
    return Pipeline(queue, load(llama))


def reused(queue):
    return [response["usage"].get("reused", False) for response in queue.column("response") if response]


def rows(queue, table):
    return queue.do(lambda connection: connection.execute(select(table)).all())


def cancel_first_job(queue):
    queue.do(jobs.cancel, "default", queue.column("id")[0])


def test_a_thousand_identical_lines_generate_once_on_two_workers(queue, pipeline, llama, monkeypatch):
    monkeypatch.setattr(duplicates, "RELEASED_JOBS", 300)
    workers = [pipeline, Pipeline(queue, load(llama))]
    batch = queue.add_batch([PROMPT] * 1000, **REUSE)
    for _ in range(40):
        for worker in workers:
            worker.rounds()

    assert Counter(reused(queue)) == {False: 1, True: 999}
    assert sum(worker.engine.computed_tokens for worker in workers) == 3 + 4
    assert sum(worker.counter("generated") for worker in workers) == 5
    assert sum(worker.counter("cached") for worker in workers) == 999 * 3
    batch = queue.do(batches.by_key, batch.pk)
    assert (batch.prompt_tokens, batch.cached_tokens, batch.generated_tokens) == (3000, 2997, 5)
    assert (batch.completed, batch.reused_answers, batch.cut_off_answers) == (1000, 999, 1000)
    responses = queue.column("response")
    assert len({response["id"] for response in responses}) == 1000
    assert all(response["choices"] == responses[0]["choices"] for response in responses)
    assert rows(queue, schema.first_jobs) == []


def test_a_cancelled_first_job_passes_its_turn_to_one_duplicate(queue, pipeline):
    queue.add_batch([PROMPT] * 4, **REUSE)
    pipeline.rounds(2)
    assert queue.column("status") == ["running", "held", "held", "held"]
    cancel_first_job(queue)
    pipeline.finish()
    assert queue.column("status") == ["cancelled", "completed", "completed", "completed"]
    assert reused(queue) == [False, True, True]


def test_a_failure_is_not_stored_and_its_duplicates_run_together(queue, pipeline):
    queue.add_batch([PROMPT] * 4, **REUSE)
    pipeline.rounds()
    queue.do(results.commit, {queue.column("pk")[0]: leases.CRASHED})
    pipeline.rounds()
    assert queue.column("status") == ["failed", "running", "running", "running"]
    assert rows(queue, schema.answers) == []


def test_duplicates_wait_for_a_first_job_whose_worker_is_lost_and_its_late_result_is_not_stored(queue, pipeline, llama):
    queue.add_batch([PROMPT] * 3, **REUSE)
    pipeline.rounds()
    queue.do(leases.revoke, pipeline.database.lease.pk, crashed=True)
    pipeline.engine_round(5)
    pipeline.database_round()
    assert rows(queue, schema.answers) == []

    Pipeline(queue, load(llama)).finish()
    assert reused(queue) == [False, True, True]
    assert queue.column("crashes") == [1, 0, 0]


def test_no_job_waits_for_a_less_urgent_one_or_for_one_of_another_run(queue, pipeline, llama):
    queue.add_batch([PROMPT], **REUSE)
    pipeline.rounds()
    urgent = queue.add_batch([PROMPT], **REUSE)
    queue.execute(update(schema.jobs).filter_by(batch_pk=urgent.pk).values(priority=5))
    pipeline.rounds()
    queue.model_pk = queue.do(models.publish, "run-1", models.ModelInfo("m", "f", 4096, 16, {}))
    queue.add_batch([PROMPT], **REUSE)
    Pipeline(queue, load(llama)).rounds()
    assert queue.column("status") == ["running"] * 3


def test_the_tenant_that_stores_most_makes_room_and_old_answers_go(queue, llama):
    pipeline = Pipeline(queue, load(llama), budget=8000, max_age=1000)
    queue.add_batch([PROMPT], "small", **REUSE)
    pipeline.finish()
    queue.add_batch([[5, 9 + index] for index in range(30)], "large", **REUSE)
    pipeline.finish()
    stored = rows(queue, schema.answers)
    assert 7000 < sum(row.bytes for row in stored) <= 8000
    assert queue.do(answers.amount) == (len(stored), sum(row.bytes for row in stored))
    assert queue.do(answers.amount, "small").answers == 1

    queue.execute(
        update(schema.answers).filter_by(tenant="large").values(created_at=schema.answers.c.created_at - 1001)
    )
    found = queue.do(answers.find, [row.key for row in stored], answers.AnswerLimits(max_age=1000))
    assert len(found) == 1
    pipeline.rounds()
    assert list(queue.do(answers.by_tenant)) == [row.tenant for row in rows(queue, schema.answers)] == ["small"]


def test_removal_goes_in_bounded_steps_and_clearing_takes_one_tenants_answers(queue, monkeypatch):
    monkeypatch.setattr(answers, "REMOVED_ROWS", 4)
    result = results.Result("completed", 200, {"text": "a\0\ud800"})
    new = [answers.NewAnswer(f"{tenant}{n}".encode(), tenant, 1, result) for tenant in "abc" for n in range(10)]
    for _ in range(2):
        queue.do(answers.add, new, answers.AnswerLimits())
    assert queue.do(answers.read, [b"a1"])[b"a1"].response == result.response
    assert answers.clear(queue.database, "a").answers == 10
    assert {tenant: amount.answers for tenant, amount in queue.do(answers.by_tenant).items()} == {"b": 10, "c": 10}
    assert queue.do(answers.trim, answers.AnswerLimits(budget=1))
    assert answers.clear(queue.database, None).answers == 16
    assert queue.do(answers.amount) == (0, 0)


@pytest.mark.slow
def test_racing_workers_compute_each_answer_once_while_first_jobs_are_cancelled(queue, llama):
    workers = [Pipeline(queue, load(llama)) for _ in range(3)]
    queue.add_batch([[5, 9 + index % 60] for index in range(1500)], **REUSE)
    open_jobs = select(func.count()).where(schema.jobs.c.finished_at.is_(None))

    def work(worker):
        for _ in range(2000):
            worker.rounds()
            with queue.database.read() as connection:
                if not connection.scalar(open_jobs):
                    return

    threads = [threading.Thread(target=work, args=(worker,)) for worker in workers]
    for thread in threads:
        thread.start()
    for job_id in queue.column("id")[:30]:
        queue.do(jobs.cancel, "default", job_id)
    for thread in threads:
        thread.join()
    assert set(queue.column("status")[30:]) == {"completed"}
    assert reused(queue).count(False) == 60
