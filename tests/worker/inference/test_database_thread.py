"""The worker with both of its real threads, beside a database that stops answering."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from prefixq.store import leases
from prefixq.store.database import Database, default_url
from prefixq_engine.settings import EngineSettings
from prefixq_worker.inference.settings import WorkerSettings
from prefixq_worker.inference.worker import start_worker
from tests.support.engines import load
from tests.support.processes import until
from tests.support.queues import Queue

SETTINGS = WorkerSettings(EngineSettings(), checkpoints=None, lease_seconds=600, stall_seconds=600)


@pytest.fixture(params=["sqlite", "postgres"])
def freezable(request, tmp_path):
    """A queue, and a context in which its database is frozen."""
    if request.param == "sqlite":
        database = Database(default_url(tmp_path))
        frozen = database.write
    else:
        postgres = request.getfixturevalue("postgres")
        database = Database(postgres.new_database())
        frozen = postgres.frozen
    database.migrate()
    yield Queue(database), frozen
    database.close()


@contextmanager
def running_until_idle(worker):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(worker.run, stop, until_idle=True)
        finally:
            stop.set()
    worker.close()


def generated_tokens(worker):
    (family,) = [family for family in worker.metrics.collect() if family.name == "prefixq_generated_tokens"]
    return family.samples[0].value


def test_steps_go_on_while_the_database_is_frozen_and_all_results_commit_when_it_thaws(freezable, llama):
    queue, frozen = freezable
    lengths = [2, 10, 50, 200]  # The first result's commit hangs while the other jobs still run.
    for max_tokens in lengths:
        queue.add_batch([[5, 6]], max_tokens=max_tokens, ignore_eos=True)
    engine = load(llama)
    has_jobs, is_frozen, batch_ended = (threading.Event() for _ in range(3))
    steps = []

    def step_once_frozen(real=engine.step):
        has_jobs.set()
        assert is_frozen.wait(60)
        steps.append(real())
        return steps[-1]

    engine.step = step_once_frozen
    worker = start_worker(queue.database, engine, queue.model_pk, SETTINGS, batch_ended.set)
    with running_until_idle(worker) as run:
        assert has_jobs.wait(60)
        with frozen():
            is_frozen.set()
            until(lambda: sum(map(len, steps)) == len(lengths), 30)
            assert len(steps) == max(lengths)
            assert not batch_ended.is_set()
            assert not run.done()
        run.result(60)
        assert queue.column("status") == ["completed"] * len(lengths)
        assert batch_ended.is_set()
        assert generated_tokens(worker) == sum(lengths)
    assert queue.do(leases.of_scope, "") == []


def test_the_lease_is_renewed_while_a_commit_waits_for_a_lock(postgres, llama):
    database = Database(postgres.new_database())
    database.migrate()
    queue = Queue(database)
    queue.add_batch([[5, 6]], max_tokens=2)
    worker = start_worker(database, load(llama), queue.model_pk, replace(SETTINGS, lease_seconds=2), lambda: None)

    def scalar(sql):
        return queue.do(lambda connection: connection.exec_driver_sql(sql).scalar())

    with ExitStack() as running:
        with database.write() as connection:
            connection.exec_driver_sql("SELECT 1 FROM batches FOR NO KEY UPDATE")
            run = running.enter_context(running_until_idle(worker))
            until(lambda: scalar("SELECT count(*) FROM pg_locks WHERE NOT granted"), 30)
            expiry = scalar("SELECT expires_at FROM leases")
            until(lambda: scalar("SELECT expires_at FROM leases") > expiry, 10)
        run.result(60)
    assert (queue.column("status"), queue.column("crashes")) == (["completed"], [0])
    database.close()


def test_whoever_has_seen_a_result_finds_it_in_the_counters(queue, llama):
    queue.add_batch([[5, 6]], max_tokens=3, ignore_eos=True)
    worker = start_worker(queue.database, load(llama), queue.model_pk, SETTINGS, lambda: None)
    may_count = threading.Event()

    def count_late(result, *, committed, real=worker.metrics.results.count):
        assert may_count.wait(60)
        real(result, committed=committed)

    worker.metrics.results.count = count_late
    with running_until_idle(worker):
        until(lambda: queue.column("status") == ["completed"], 30)
        threading.Timer(0.1, may_count.set).start()
        assert generated_tokens(worker) == 3
