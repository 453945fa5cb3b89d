"""The worker's two threads, taken round by round in one thread, so that each race happens on purpose."""

from collections import Counter
from contextlib import contextmanager

import pytest
from sqlalchemy import select, update
from sqlalchemy.exc import OperationalError

from prefixq.store import claims, jobs, leases, schema
from prefixq_worker.inference import database_thread
from prefixq_worker.inference.messages import Stop
from prefixq_worker.inference.worker import BrokenDevice
from tests.support.engines import load
from tests.support.pipeline import Pipeline

OUTAGE = OperationalError("SELECT", None, ConnectionError("the server is gone"))


@pytest.fixture
def pipeline(queue, llama, monkeypatch):
    monkeypatch.setattr(database_thread, "RETRY_SECONDS", 0)
    return Pipeline(queue, load(llama, sequences=4))


def add_jobs(queue, count, max_tokens, tenant="default", **options):
    prompts = [[5, 9 + index] for index in range(count)]
    queue.add_batch(prompts, tenant, max_tokens=max_tokens, ignore_eos=True, **options)


def expire_lease(queue):
    """Let the lease run out, and let the dispatcher take its jobs back."""
    queue.execute(update(schema.leases).values(expires_at=0))
    for lease_pk in queue.do(leases.expired, ""):
        queue.do(leases.revoke, lease_pk, crashed=False)


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@contextmanager
def replaced(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


def test_the_engines_side_never_touches_the_database(queue, pipeline):
    add_jobs(queue, 6, max_tokens=3)
    for _ in range(10):
        pipeline.database_round()
        with replaced(queue.database, "read", None), replaced(queue.database, "write", None):
            pipeline.engine_round()
    assert queue.column("status") == ["completed"] * 6


def test_the_next_claim_comes_before_the_engine_runs_dry(queue, pipeline):
    add_jobs(queue, 400, max_tokens=1)
    pipeline.database_round()
    assert Counter(queue.column("status")) == {"running": 256, "queued": 144}
    for step in range(1, 101):
        pipeline.engine_round()
        assert pipeline.engine.computed_tokens == 1 + 4 * step  # The shared first token, and four jobs in each step.
        pipeline.database_round()
    assert queue.column("status") == ["completed"] * 400


def test_a_job_that_is_cancelled_while_its_result_is_on_its_way_stays_cancelled(queue, pipeline):
    add_jobs(queue, 2, max_tokens=1)
    pipeline.rounds()
    assert len(pipeline.engine) == 0
    queue.do(jobs.cancel, "default", queue.column("id")[1])
    pipeline.rounds()
    assert queue.column("status") == ["completed", "cancelled"]
    assert (pipeline.counter("generated"), pipeline.counter("discarded")) == (1, 1)


def test_a_job_that_is_cancelled_while_its_claim_is_on_its_way_leaves_the_engine(queue, pipeline):
    add_jobs(queue, 1, max_tokens=1000, n=2)
    pipeline.database_round()
    queue.do(jobs.cancel, "default", queue.column("id")[0])
    pipeline.engine_round()
    assert len(pipeline.engine) == 2
    pipeline.rounds()
    assert len(pipeline.engine) == 0


def test_a_job_that_finishes_behind_a_poll_is_not_given_back(queue, pipeline):
    add_jobs(queue, 1, max_tokens=3)
    pipeline.rounds()  # The first step runs behind a poll that names the job.
    pipeline.engine_round(2)
    pipeline.finish()
    assert (pipeline.counter("generated"), pipeline.counter("discarded")) == (3, 0)


def test_a_result_never_commits_under_a_later_lease_that_holds_the_same_job(queue, llama):
    pipeline = Pipeline(queue, load(llama))
    add_jobs(queue, 1, max_tokens=3)
    pipeline.database_round()
    expire_lease(queue)  # Between the claim and its arrival in the engine.
    pipeline.engine_round()
    pipeline.database.lease.renew()
    pipeline.database_round()
    (new_lease,) = queue.do(leases.of_scope, "")
    assert len(queue.claim(new_lease)) == 1
    with replaced(pipeline.database, "replies", lambda _: []):  # The news of the lease is slow to arrive.
        pipeline.engine_round(2)
    pipeline.database_round()
    assert queue.column("status") == ["running"]
    assert pipeline.counter("discarded") == 4
    pipeline.finish()
    assert (queue.column("crashes"), pipeline.counter("generated")) == ([0], 3)


def test_the_jobs_of_an_expired_lease_leave_the_engine_and_run_once_under_the_next(queue, pipeline):
    add_jobs(queue, 2, max_tokens=20)
    pipeline.rounds(3)
    queue.execute(update(schema.leases).values(expires_at=0))
    pipeline.database.lease.renew()
    pipeline.database_round()
    pipeline.engine_round()
    assert (len(pipeline.engine), queue.column("status")) == (0, ["queued"] * 2)
    pipeline.finish()
    assert (queue.column("crashes"), pipeline.counter("generated")) == ([0, 0], 40)


def test_a_crash_is_blamed_only_on_the_jobs_that_the_engine_had(queue, pipeline):
    add_jobs(queue, 1, max_tokens=1)
    add_jobs(queue, 2, max_tokens=20)
    pipeline.rounds()  # The first job's result is now on its way.
    add_jobs(queue, 1, max_tokens=20)

    def claim_and_crash():
        pipeline.database_round()
        assert queue.column("status")[-1] == "running"
        raise ValueError

    with replaced(pipeline.engine, "step", claim_and_crash):
        pipeline.engine_round()
    pipeline.engine_round()
    assert len(pipeline.engine) == 0  # The claim of the lease that has crashed is not run.
    pipeline.database_round()
    assert queue.column("status") == ["completed", "queued", "queued", "queued"]
    assert queue.column("crashes") == [0, 1, 1, 0]
    pipeline.finish()
    assert (queue.column("status"), pipeline.counter("generated")) == (["completed"] * 4, 61)


def test_results_from_before_a_crash_commit_before_the_lease_ends(queue, pipeline):
    add_jobs(queue, 1, max_tokens=1)
    add_jobs(queue, 1, max_tokens=20)
    pipeline.rounds()
    with replaced(pipeline.engine, "step", raising(ValueError())):
        pipeline.engine_round()
    pipeline.database_round()
    assert (queue.column("status"), queue.column("crashes")) == (["completed", "queued"], [0, 1])


def test_a_job_that_makes_every_step_raise_fails_alone(queue, pipeline):
    add_jobs(queue, 3, max_tokens=2)

    def step(real=pipeline.engine.step):
        if queue.column("status")[1] == "running":
            raise ValueError
        return real()

    with replaced(pipeline.engine, "step", step):
        pipeline.finish()
    assert queue.column("status") == ["completed", "failed", "completed"]
    assert queue.column("error")[1]["code"] == "worker_crashed"


def test_suspects_wait_for_a_rehearsal_and_then_run_without_other_jobs(queue, pipeline):
    add_jobs(queue, 1, max_tokens=10)
    queue.execute(update(schema.jobs).values(crashes=leases.ALONE_CRASHES))
    pipeline.rounds()
    assert queue.column("status") == ["queued"]
    assert pipeline.counter("discarded") > 0
    add_jobs(queue, 1, max_tokens=10)
    pipeline.rounds(5)
    assert queue.column("status") == ["running", "queued"]
    pipeline.finish()


def test_a_busy_worker_goes_on_past_a_suspect_until_that_is_overdue(queue, pipeline, monkeypatch):
    add_jobs(queue, 1, max_tokens=30, tenant="bob")
    pipeline.rounds()
    add_jobs(queue, 1, max_tokens=1, tenant="ann")
    queue.execute(update(schema.jobs).where(schema.jobs.c.tenant == "ann").values(crashes=leases.SUSPECT_CRASHES))
    add_jobs(queue, 1, max_tokens=1, tenant="bob")
    pipeline.rounds(3)
    assert queue.column("status") == ["running", "queued", "completed"]
    monkeypatch.setattr(database_thread, "SUSPECT_PATIENCE_SECONDS", 0)
    add_jobs(queue, 1, max_tokens=1, tenant="bob")
    pipeline.finish()
    ended_at = queue.column("finished_at")
    assert ended_at[0] <= ended_at[1] <= ended_at[3]


def test_a_worker_that_fails_its_rehearsal_takes_no_suspect(queue, pipeline):
    add_jobs(queue, 1, max_tokens=1)
    queue.execute(update(schema.jobs).values(crashes=leases.SUSPECT_CRASHES))
    with replaced(pipeline.engine, "step", raising(ValueError())), pytest.raises(BrokenDevice):
        pipeline.rounds()
    assert queue.column("status") == ["queued"]


def test_a_job_that_is_too_long_for_the_cache_fails_and_the_others_run(queue, llama):
    pipeline = Pipeline(queue, load(llama, cache_memory=1 << 18))
    add_jobs(queue, 1, max_tokens=pipeline.engine.capacity)
    add_jobs(queue, 1, max_tokens=1)
    pipeline.finish()
    assert queue.column("status") == ["failed", "completed"]
    assert "--cache-memory" in queue.column("error")[0]["message"]


def test_results_wait_out_an_outage(queue, pipeline):
    add_jobs(queue, 2, max_tokens=3)
    pipeline.database_round()
    with replaced(queue.database, "write", raising(OUTAGE)):
        pipeline.rounds(5)
    assert (len(pipeline.engine), queue.column("status"), pipeline.counter("generated")) == (0, ["running"] * 2, 0)
    pipeline.database_round()
    assert (queue.column("status"), pipeline.counter("generated")) == (["completed"] * 2, 6)


def test_a_claim_whose_answer_is_lost_with_the_connection_is_made_again(queue, pipeline):
    @contextmanager
    def commit_and_fail(real=queue.database.write):
        with real() as connection:
            yield connection
        raise OUTAGE

    add_jobs(queue, 2, max_tokens=1)
    with replaced(queue.database, "write", commit_and_fail):
        pipeline.rounds()
    assert (len(pipeline.engine), queue.column("status")) == (0, ["running"] * 2)
    pipeline.finish()
    assert queue.column("crashes") == [0, 0]


def test_a_renewal_that_fails_is_tried_again_after_a_second(queue, pipeline):
    def expiry():
        return queue.do(lambda connection: connection.scalar(select(schema.leases.c.expires_at)))

    queue.execute(update(schema.leases).values(expires_at=schema.leases.c.expires_at - 15))
    before = expiry()
    with replaced(leases, "renew", raising(OUTAGE)):
        assert pipeline.database.lease.renew() == 1
    assert (expiry(), pipeline.database.lease.expired) == (before, False)
    assert pipeline.database.lease.renew() == 15
    assert expiry() > before + 14


def test_an_error_that_is_no_outage_is_raised_in_the_engines_thread(queue, pipeline):
    with replaced(claims, "queue_head", raising(KeyError("a bug"))), pytest.raises(KeyError, match="a bug"):
        pipeline.rounds()


def test_a_stop_commits_what_has_finished_and_gives_the_rest_back_unblamed(queue, pipeline):
    add_jobs(queue, 1, max_tokens=1)
    add_jobs(queue, 1, max_tokens=20)
    pipeline.rounds()
    pipeline.database.send(Stop())
    pipeline.database_round()
    assert (queue.column("status"), queue.column("crashes")) == (["completed", "queued"], [0, 0])
    assert queue.do(leases.of_scope, "") == []
