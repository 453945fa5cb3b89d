"""Whatever fails in mid-batch, each job ends with exactly one result, and nobody has to step in."""

import signal
import time

import pytest

from tests.support.cluster import Cluster
from tests.support.processes import COMPLETIONS, line, until
from tests.support.servers import Postgres, Redis
from tests.support.variants import slow_except

LINES = [line(str(at), [5] * 70 + [9 + at], max_tokens=1 + 4 * at) for at in range(60)]
FEW = [line(str(at), [5, 9 + at]) for at in range(12)]

# A real stop, with the batch's row and the jobs' rows locked.
FREEZES_IN_A_COMMIT = """
import os, signal, sys
from prefixq.store import results
def add_to_total(*arguments, real=results.add_to_total):
    if os.path.exists(flag := sys.argv[-1] + ".freeze"):
        os.remove(flag)
        os.kill(os.getpid(), signal.SIGSTOP)
    real(*arguments)
results.add_to_total = add_to_total
"""
# The fault begins once the model has passed the checks at its start.
IN_THE_MODEL = """
import os, time
from prefixq_engine.models.decoder import Decoder
from prefixq_worker.inference.worker import Worker
def call(model, step, real=Decoder.hidden):
    {}
    return real(model, step)
def run(worker, stop, real=Worker.run, **options):
    Decoder.hidden = call
    real(worker, stop, **options)
Worker.run = run
"""


@pytest.fixture(scope="module")
def stack(llama, tmp_path_factory):
    with (
        Postgres() as postgres,
        Redis() as redis,
        Cluster(tmp_path_factory.mktemp("faults"), postgres, redis) as cluster,
    ):
        cluster.postgres, cluster.redis = postgres, redis
        for _ in range(2):
            cluster.add_worker(llama, fault=FREEZES_IN_A_COMMIT)
        yield cluster.ready()


def assert_one_result_each(client, batch, lines, earlier=()):
    batch = client.finish(batch)
    outputs = client.lines(batch.output_file_id)
    assert [each["custom_id"] for each in outputs] == [each["custom_id"] for each in lines]
    assert (batch.request_counts.completed, batch.request_counts.failed) == (len(lines), 0)
    assert batch.usage.output_tokens == sum(each["body"]["max_tokens"] for each in lines)
    assert all(each in outputs for each in earlier)


def kill_worker(stack):
    until(lambda: stack.sql("SELECT count(DISTINCT lease_pk) FROM jobs") == [(2,)])
    stack.workers[0].kill().start()
    yield
    stack.workers[0].ready()


def stop_worker(stack):
    stack.workers[0].popen.terminate()
    assert stack.workers[0].popen.wait(30) == 0
    assert stack.sql("SELECT max(crashes) FROM jobs WHERE finished_at IS NULL") in ([(0,)], [(None,)])
    assert stack.sql("SELECT count(*) FROM leases") == [(1,)]
    stack.workers[0].start()
    yield
    stack.workers[0].ready()


def kill_api(stack):
    stack.api.kill().start().ready()
    yield


def kill_dispatcher(stack):
    stack.dispatcher.kill().start()
    yield


def freeze_worker(stack):
    worker = stack.workers[0]
    worker.popen.send_signal(signal.SIGSTOP)
    yield
    worker.popen.send_signal(signal.SIGCONT)
    until(lambda: stack.sql("SELECT count(*) FROM leases") == [(2,)])


def freeze_worker_in_a_commit(stack):
    worker, flag = stack.workers[0], stack.folder / "worker0.freeze"
    refused = len(worker.events("result refused"))
    flag.touch()
    until(lambda: not flag.exists())
    yield
    worker.popen.send_signal(signal.SIGCONT)
    until(lambda: len(worker.events("result refused")) > refused)
    until(lambda: stack.sql("SELECT count(*) FROM leases") == [(2,)])


def flush_redis(stack):
    stack.redis.client.flushall()
    yield


def restart_redis(stack):
    stack.redis.stop()
    time.sleep(1)
    stack.redis.start()
    yield
    # The dispatcher and both workers listen again.
    until(lambda: sum(each["cmd"] == "brpop" for each in stack.redis.client.client_list()) == 3)


def restart_postgres(stack):
    stack.postgres.stop()
    time.sleep(1)
    stack.postgres.start()
    yield


FAULTS = [kill_worker, stop_worker, kill_api, kill_dispatcher, freeze_worker, freeze_worker_in_a_commit]
FAULTS += [flush_redis, restart_redis, restart_postgres]
QUICK_FAULTS = [kill_worker, flush_redis]


@pytest.mark.parametrize("fault", slow_except(FAULTS, QUICK_FAULTS), ids=lambda fault: fault.__name__)
def test_a_batch_survives(stack, fault):
    client = stack.client()
    until(lambda: stack.sql("SELECT count(*) FROM leases") == [(2,)])
    batch = client.submit(LINES, COMPLETIONS)
    earlier = until(lambda: client.http.get(f"/v1/batches/{batch.id}/results").json()["data"])
    until(lambda: stack.sql("SELECT count(DISTINCT lease_pk) FROM jobs") == [(2,)], 10)
    phases = fault(stack)
    next(phases)
    client = stack.client()
    assert_one_result_each(client, batch, LINES, earlier)
    before = client.http.get(f"/v1/batches/{batch.id}/results").json()
    next(phases, None)
    assert client.http.post(COMPLETIONS, json=FEW[0]["body"]).status_code == 200
    assert client.http.get(f"/v1/batches/{batch.id}/results").json() == before


def test_what_is_submitted_while_redis_is_down_runs_when_it_is_back(stack):
    stack.redis.stop()
    try:
        client = stack.client()
        batch = client.submit(FEW, COMPLETIONS)
    finally:
        stack.redis.start()
    assert_one_result_each(client, batch, FEW)


@pytest.mark.parametrize("crash", ["raise ValueError", "os.abort()"])
@pytest.mark.slow
def test_a_job_that_crashes_its_worker_every_time_fails_alone(stack, llama, crash):
    name, client = crash[:2], stack.client()
    fault = IN_THE_MODEL.format(f"if 444 in step.tokens: {crash}")
    worker = stack.add_worker(llama, "--lease-seconds", 1, name=name, fault=fault).ready()
    lines = [line("good", [5, 6], model=name), line("poison", [5, 444], model=name), line("fine", [7], model=name)]
    batch = client.submit(lines, COMPLETIONS)

    def restarted_until_done():
        if worker.popen.poll() is not None:  # As any process supervisor would.
            worker.start()
        return client.batch(batch).status == "completed"

    until(restarted_until_done)
    worker.kill()
    stack.sql("DELETE FROM leases WHERE model_pk != 1")
    batch = client.batch(batch)
    assert [each["custom_id"] for each in client.lines(batch.output_file_id)] == ["good", "fine"]
    assert [each["error"]["code"] for each in client.lines(batch.error_file_id)] == ["worker_crashed"]


@pytest.mark.parametrize(
    ("name", "fault", "status"),
    [
        ("raises", "raise RuntimeError('device-side assert')", 3),
        ("garbles", "return real(model, step) * float('nan')", 3),
        ("hangs", "time.sleep(600)", 4),
    ],
)
@pytest.mark.slow
def test_a_worker_with_a_broken_device_ends_and_fails_no_job(stack, llama, name, fault, status):
    worker = stack.add_worker(llama, "--stall-seconds", 2, name=name, fault=IN_THE_MODEL.format(fault)).ready()
    client = stack.client()
    batch = client.submit([line(each["custom_id"], [5, 6], model=name) for each in FEW], COMPLETIONS)
    assert worker.popen.wait(60) == status
    until(
        lambda: stack.sql("SELECT status, count(*) FROM jobs WHERE finished_at IS NULL GROUP BY 1") == [("queued", 12)]
    )
    assert stack.sql("SELECT max(crashes) FROM jobs WHERE finished_at IS NULL") == [(int(name == "hangs"),)]
    if name == "hangs":  # Restarted, it must not go on to fail the jobs that it has made suspects of.
        stack.sql("UPDATE jobs SET crashes = 5 WHERE finished_at IS NULL")
        assert worker.start().popen.wait(60) == status
        assert stack.sql("SELECT DISTINCT status, crashes FROM jobs WHERE finished_at IS NULL") == [("queued", 5)]
        stack.sql("DELETE FROM leases WHERE model_pk != 1")
    client.openai.batches.cancel(batch.id)
    client.finish(batch)
