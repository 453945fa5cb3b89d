import json
import math
import subprocess
import sys
from contextlib import contextmanager

import pytest
from sqlalchemy import update
from sqlalchemy.exc import OperationalError

from prefixq.protocol import batch_file
from prefixq.store import dispatchers, jobs, schema
from prefixq_worker.dispatch import finalize, lease, task
from prefixq_worker.dispatch.dispatcher import Dispatcher
from prefixq_worker.dispatch.poller import POLL_SECONDS
from prefixq_worker.dispatch.prompter import Prompter
from prefixq_worker.dispatch.task import Abandoned
from tests.support.cluster import Cluster
from tests.support.processes import COMPLETIONS, jsonl, line, parse_jsonl

POISON = 77
STAGES = {
    "validating": (batch_file, "parse_json", lambda text: f"[{POISON}]" in text),
    "preparing": (Prompter, "prepare", lambda self, tenant, url, body, *_, **__: body["prompt"] == [POISON]),
    "finalizing": (finalize, "output_line", lambda job: bytes(job.custom_id) == b'"poison"'),
}
"""The function that crashes, and the arguments that make it."""
POISONED = jsonl([*(line(str(number), [5]) for number in range(12)), line("poison", [POISON])])


def kill(site):
    """Leave the database as a dispatcher's death and the next one's start do."""
    for pk in site.read(dispatchers.of_scope, ""):
        site.queue.do(dispatchers.revoke, pk, crashed=True)
    site.dispatcher.stop()
    site.restart()


def poison(monkeypatch, stage, crash):
    owner, name, is_poison = STAGES[stage]
    real = getattr(owner, name)

    def poisoned(*arguments, **options):
        return crash() if is_poison(*arguments, **options) else real(*arguments, **options)

    monkeypatch.setattr(owner, name, poisoned)


@pytest.fixture
def deaths(site):
    return []


@pytest.fixture
def die(site, deaths):
    def die():
        deaths.append(site.dispatcher)
        kill(site)
        raise Abandoned

    return die


@pytest.mark.parametrize("stage", STAGES)
def test_a_batch_that_kills_dispatchers_fails_by_name_and_no_other_does(site, monkeypatch, die, deaths, stage):
    poison(monkeypatch, stage, die)
    innocent = site.submit("innocent", 70, "ann")
    guilty = site.submit("guilty", POISONED, "bob")
    site.settle()
    while site.answer(100):
        site.settle()
    (error,) = guilty().errors
    assert (guilty().status, error["code"], guilty().id in error["message"]) == ("failed", "dispatcher_crashed", True)
    assert guilty().completed == (13 if stage == "finalizing" else 0)
    assert guilty().completed + guilty().failed == guilty().total
    assert (innocent().status, innocent().completed, len(deaths)) == ("completed", 70, dispatchers.FATAL_CRASHES)


def test_a_job_that_kills_dispatchers_fails_by_name_and_those_of_its_group_start_afresh(site, monkeypatch, die):
    poison(monkeypatch, "preparing", die)
    before, guilty, after = (site.post([token]) for token in (5, POISON, 5))
    site.settle()
    assert (guilty().error["code"], guilty().id in guilty().error["message"]) == ("dispatcher_crashed", True)
    assert [(job().status, job().crashes) for job in (before, after)] == [("queued", 0)] * 2


def test_a_batch_that_keeps_running_out_of_memory_fails(site, monkeypatch):
    def run_out_of_memory():
        raise MemoryError

    poison(monkeypatch, "validating", run_out_of_memory)
    batch = site.submit("in", POISONED)
    site.settle()
    assert (batch().status, batch().errors[0]["code"]) == ("failed", "dispatcher_crashed")


def test_deaths_between_slices_fail_nothing_and_clean_stops_count_for_nothing(site):
    batch = site.submit("in", 90)
    site.slices_until(lambda: batch().prepared)
    site.dispatcher.stop()
    assert (batch().crashes, batch().dispatcher_pk) == (0, None)
    site.restart()
    for _ in range(dispatchers.FATAL_CRASHES + 1):
        site.dispatcher.advance_batches()
        kill(site)
    assert batch().status == "in_progress"
    assert 0 < batch().crashes <= dispatchers.SUSPECT_CRASHES
    site.settle()
    assert (batch().prepared, batch().crashes) == (90, 0)


def crash_at(monkeypatch, stage, die, calls):
    """Make one dispatcher after another die, each when it has called the stage's function so many times."""
    owner, name, _ = STAGES[stage]
    real = getattr(owner, name)
    countdowns = list(calls)

    def crashing(*arguments, **options):
        if countdowns:
            countdowns[0] -= 1
            if not countdowns[0]:
                del countdowns[0]
                die()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, crashing)


@pytest.mark.parametrize(
    ("stage", "calls"), [("validating", [70, 5] * 4), ("preparing", [11] * 8), ("finalizing", [70, 5] * 4)]
)
def test_a_batch_survives_dispatchers_that_are_killed_while_they_work_on_it(
    site, monkeypatch, die, deaths, stage, calls
):
    monkeypatch.setattr(jobs, "PAGE", 10)
    crash_at(monkeypatch, stage, die, calls)
    batch = site.submit("in", 90)
    site.settle()
    site.answer(90)
    site.settle()
    assert (batch().status, batch().completed, len(deaths)) == ("completed", 90, len(calls))


def test_a_batch_that_kills_dispatchers_at_changing_places_fails_in_the_end(site, monkeypatch, die, deaths):
    crash_at(monkeypatch, "validating", die, [40, 5] * dispatchers.MOST_CRASHES)
    batch = site.submit("in", 90)
    site.settle()
    assert (batch().errors[0]["code"], len(deaths)) == ("dispatcher_crashed", dispatchers.MOST_CRASHES)


def test_a_slow_poisoned_batch_fails_although_the_clock_would_cut_its_slices_differently(
    site, monkeypatch, die, deaths
):
    def die_and_change_pace():
        monkeypatch.setattr(task, "SLICE_SECONDS", 1e-9 if len(deaths) % 2 else math.inf)
        die()

    poison(monkeypatch, "validating", die_and_change_pace)
    batch = site.submit("in", POISONED)
    site.settle()
    assert (batch().errors[0]["code"], len(deaths)) == ("dispatcher_crashed", dispatchers.FATAL_CRASHES)


def test_a_short_lease_of_the_workers_leaves_a_dispatcher_time_to_renew_its_own(site):
    Dispatcher(site.queue.database, site.folder, "", None, lease_seconds=1).renew()
    site.queue.execute(update(schema.dispatchers).values(expires_at=schema.dispatchers.c.expires_at - POLL_SECONDS))
    assert site.read(dispatchers.expired, "") == []


def test_a_lease_that_expires_in_an_outage_goes_on_and_only_a_dead_dispatchers_is_revoked(site, monkeypatch):
    @contextmanager
    def unreachable():
        raise OperationalError("", None, OSError("the database is away"))
        yield

    holder, other = site.dispatcher, site.restart()
    batch = site.submit("in", 90)
    holder.advance_batches()
    monkeypatch.setattr(lease, "CONTACT_SECONDS", 1e-9)  # One renewal after the first is enough.
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1e9)
    other.renew()
    with monkeypatch.context() as patch:
        patch.setattr(site.queue.database, "write", unreachable)
        with pytest.raises(OperationalError):
            other.renew()
    site.queue.execute(update(schema.dispatchers).values(expires_at=0))
    for dispatcher in (other, holder, other):
        dispatcher.renew()
    assert (batch().crashes, other.advance_batches()) == (0, False)

    site.queue.execute(update(schema.dispatchers).values(expires_at=0))
    other.renew()
    assert batch().crashes == 1
    site.settle()
    holder.renew()
    assert (batch().prepared, holder.advance_batches()) == (90, False)


KILL_AT_POISON = f"""
import os
from prefixq_worker.dispatch import lease
from prefixq_worker.dispatch.prompter import Prompter
real = Prompter.read
Prompter.read = lambda self, url, body, at: os._exit(9) if body["prompt"] == [{POISON}] else real(self, url, body, at)
lease.CONTACT_SECONDS = 0
"""


@pytest.mark.slow
def test_with_celery_a_batch_that_kills_the_dispatcher_fails_and_another_tenants_completes(
    tmp_path, postgres, redis, llama
):
    with Cluster(tmp_path, postgres, redis) as cluster:
        cluster.add_worker(llama)
        cluster.ready().dispatcher.popen.terminate()
        cluster.dispatcher.popen.wait(30)
        assert cluster.sql("SELECT count(*) FROM dispatchers") == [(0,)]
        created = [cluster.command("keys", "create", "--tenant", name, "--json") for name in ("ann", "bob")]
        ann, bob = (cluster.client(json.loads(each.stdout)["key"]) for each in created)
        guilty = ann.submit(POISONED, COMPLETIONS)
        innocent = bob.submit([line("a", [5])], COMPLETIONS)
        dispatcher = cluster.spawn("poisoned", "dispatcher", "--files-url", tmp_path / "files", fault=KILL_AT_POISON)
        for _ in range(dispatchers.FATAL_CRASHES):
            assert dispatcher.popen.wait(120) == 9
            cluster.sql("UPDATE dispatchers SET expires_at = 0")
            dispatcher.start()
        assert ann.finish(guilty).errors.data[0].code == "dispatcher_crashed"
        assert bob.finish(innocent).status == "completed"


def run_with(fault, folder, model):
    """`prefixq run` on the folder's in.jsonl. `fault` is Python that runs first, in the same process."""
    launcher = f"{fault}\nfrom prefixq.cli.main import main\nmain()"
    options = ["--model", model, "--data-dir", folder / "data", "-o", folder / "out.jsonl"]
    command = [sys.executable, "-c", launcher, "run", folder / "in.jsonl", *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_a_run_resumes_however_often_it_was_killed_at_the_same_line(tmp_path, llama):
    (tmp_path / "in.jsonl").write_bytes(POISONED)
    runs = [run_with(KILL_AT_POISON, tmp_path, llama) for _ in range(dispatchers.FATAL_CRASHES)]
    runs.append(run_with("", tmp_path, llama))
    assert [run.returncode for run in runs] == [9] * dispatchers.FATAL_CRASHES + [0]
    assert [each["error"] for each in parse_jsonl((tmp_path / "out.jsonl").read_text())] == [None] * 13


@pytest.mark.slow
def test_a_run_whose_batch_fails_writes_the_results_that_had_finished(tmp_path, llama):
    (tmp_path / "in.jsonl").write_bytes(POISONED)
    fault = "from prefixq_worker.dispatch import finalize\nfinalize.optimum_tokens = lambda *_: bytes(1 << 60)"
    run = run_with(fault, tmp_path, llama)
    assert (run.returncode, "dispatcher crashed" in run.stderr) == (2, True)
    assert len(parse_jsonl((tmp_path / "out.jsonl").read_text())) == 13
