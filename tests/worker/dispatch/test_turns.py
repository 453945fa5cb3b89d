import gzip
import threading
import tracemalloc

import pytest
from sqlalchemy import insert

from prefixq.protocol import batch_file
from prefixq.protocol.json_text import to_json
from prefixq.protocol.objects import output_line
from prefixq.store import columns, jobs, paging, schema
from prefixq_worker.dispatch import fairness, single_jobs
from prefixq_worker.dispatch.prompter import Prompter
from tests.support.database_work import database_work
from tests.support.processes import jsonl, line, until


def test_behind_twenty_batches_another_tenants_line_takes_one_slice_to_start_and_one_to_end(site):
    large = [site.submit(f"large{number}", 100, "ann") for number in range(20)]
    site.slices_until(lambda: large[0]().prepared)
    small = site.submit("small", 1, "bob")
    assert site.slices_until(lambda: small().prepared) == 1
    assert site.answer(1) == 1
    assert site.slices_until(lambda: small().status == "completed") <= 2
    assert max(batch().prepared for batch in large) <= 20


def test_tenants_get_equal_work_however_many_batches_they_have(site):
    many = [site.submit(f"ann{number}", 30, "ann") for number in range(12)]
    one = site.submit("bob", 120, "bob")
    site.slices_until(lambda: one().prepared == 120)
    assert 80 <= sum(batch().prepared for batch in many) <= 130


def test_a_higher_priority_goes_first_whatever_its_tenant_has_used(site):
    low = site.submit("low", 50, "ann", priority=-1)
    high = site.submit("high", 50, "bob")
    site.slices_until(lambda: high().prepared == 50)
    assert low().status == "validating"


def test_writing_result_files_takes_turns_too(site):
    large = site.submit("large", 60, "ann")
    site.settle()
    site.answer(60)
    site.slices_until(lambda: large().status == "finalizing")
    small = site.submit("small", 1, "bob")
    assert site.slices_until(lambda: small().prepared) == 1
    assert large().status == "finalizing"
    site.settle()
    assert [each["custom_id"] for each in site.lines(large().output_file_id)] == [f"large-{at}" for at in range(60)]


def test_a_file_of_blank_lines_takes_turns(site):
    blank = site.submit("blank", gzip.compress(b"\n" * 1_000_000), "ann")
    site.dispatcher.advance_batches()
    small = site.submit("small", 1, "bob")
    assert site.slices_until(lambda: small().prepared) == 1
    assert blank().status == "validating"


def test_a_finished_batch_ends_at_once_and_at_the_same_cost_among_two_thousand(site):
    def start_and_end(batch):
        assert site.slices_until(lambda: batch().prepared) == 1
        site.answer(1)
        assert site.slices_until(lambda: batch().status == "completed") == 1

    first = site.submit("first", 1)
    alone = database_work(site.queue.database, lambda: start_and_end(first))
    second = site.submit("second", 1)
    shared = {"scope": "", "input_file_id": "second", "created_at": 0, "expires_at": 1e11}
    waiting = shared | {"status": "validating", "total": 0, "prepared": 0}
    running = shared | {"status": "in_progress", "total": 1, "prepared": 1}
    rows = [{"id": str(number), **(waiting if number % 2 else running)} for number in range(2000)]
    site.queue.do(lambda connection: connection.execute(insert(schema.batches), rows))
    assert 0 < database_work(site.queue.database, lambda: start_and_end(second)) <= 2 * alone


def test_two_dispatchers_parse_each_line_twice_in_all_also_when_one_takes_over(site, monkeypatch):
    parsed = []
    monkeypatch.setattr(
        batch_file, "parse_json", lambda text, real=batch_file.parse_json: parsed.append(1) or real(text)
    )
    first, second = site.dispatcher, site.restart()
    batch = site.submit("in", 80)
    while batch().prepared < 40:
        assert first.advance_batches()
        assert not second.advance_batches()
    first.stop()
    site.settle()
    assert len(parsed) == 2 * 80
    assert site.queue.column("custom_id") == [f"in-{at}" for at in range(80)]
    assert set(site.queue.column("status")) == {"queued"}


def test_a_file_that_is_slow_to_read_holds_up_no_other_batch(site, monkeypatch):
    monkeypatch.setattr(fairness, "PATIENCE_SECONDS", 0.01)
    released = threading.Event()
    site.folder.open = lambda name, real=site.folder.open: (name != "huge" or released.wait(60)) and real(name)
    huge, small = site.submit("huge", 3), site.submit("small", 3)
    site.slices_until(lambda: small().prepared == 3)
    assert huge().status == "validating"
    released.set()
    site.settle()
    assert huge().prepared == 3


def test_a_slice_of_long_lines_is_bounded_in_bytes(site):
    batch = site.submit("in", jsonl([line(str(number), [5]) | {"note": "x" * 30_000} for number in range(9)]))
    site.slices_until(lambda: batch().prepared)
    assert batch().prepared <= 3


def test_a_batch_that_waits_for_its_turn_holds_no_line_and_no_result_in_memory(site):
    size = 1 << 20
    batch = site.submit("in", jsonl([line(str(number), [5], metadata={"note": "x" * size}) for number in range(3)]))
    site.post("Hello")  # It builds the tokenizer.
    site.dispatcher.prepare_jobs()

    def most_held_until(condition):
        held = []
        tracemalloc.start()
        while not condition():
            site.dispatcher.advance_batches()
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        return max(held)

    assert most_held_until(lambda: batch().prepared == 3) < size
    site.answer(4, "x" * 5 * size)
    assert most_held_until(lambda: batch().status == "completed") < size


def test_results_go_into_the_files_as_they_are_stored_without_being_parsed(site, monkeypatch):
    batch = site.submit("in", jsonl([line("\ud800\u2028é", [5]), line("bad", [5], n=0)]))
    site.settle()
    site.answer(1, "\0\udfff")
    expected = site.read(lambda connection: [to_json(output_line(job)) for job in jobs.outputs(connection, batch().pk)])
    parsed = []
    monkeypatch.setattr(columns, "from_json", lambda text, real=columns.from_json: parsed.append(text) or real(text))
    site.settle()
    written = [(site.path / name).read_text() for name in (batch().output_file_id, batch().error_file_id)]
    assert written == [f"{each}\n" for each in expected]
    assert not any("udfff" in text for text in parsed)


def test_pages_of_results_and_of_prompts_are_bounded_in_bytes(site, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_BYTES", 20_000)
    batch = site.submit("in", jsonl([line(str(at), [5] * (2000 if at else 1)) for at in range(9)]))
    site.settle()
    site.answer(9, "x" * 6000)
    assert len(site.read(jobs.output_page, batch().pk, 0, True)) == 3
    assert [len(packed) for _, packed in site.read(jobs.prompt_page, batch().pk, 0)] == [4, 8000, 8000]
    monkeypatch.setattr(paging, "PAGE_BYTES", 1)
    site.settle()
    assert (len(site.lines(batch().output_file_id)), batch().optimum_tokens) == (9, 2000)


@pytest.fixture
def large_jobs(monkeypatch):
    """Makes a job of over 1,000 bytes large, and slow to tokenise. Gives those that have begun, and their release."""
    monkeypatch.setattr(single_jobs, "GROUP_BYTES", 1000)
    begun, released = [], threading.Event()

    def read(self, url, body, submitted_at, real=Prompter.read):
        if len(body["prompt"]) > 1000:
            begun.append(body)
            released.wait(60)
        return real(self, url, body, submitted_at)

    monkeypatch.setattr(Prompter, "read", read)
    yield begun, released
    released.set()


def test_an_urgent_job_is_prepared_before_large_ones_and_while_one_is_tokenised(site, large_jobs):
    begun, released = large_jobs
    large = [site.post([5] * 2000, priority=-100) for _ in range(2)]
    earlier = site.post("Hello")
    site.dispatcher.prepare_jobs()
    assert (earlier().status, begun) == ("queued", [])

    until(lambda: site.dispatcher.prepare_jobs() and begun)
    later = site.post("Hello")
    site.dispatcher.prepare_jobs()
    assert later().status == "queued"
    site.dispatcher.prepare_jobs()
    assert (len(begun), [job().status for job in large]) == (1, ["received", "received"])
    released.set()
    site.settle()
    assert [job().status for job in large] == ["queued", "queued"]


def test_single_jobs_take_turns_by_tenant_in_groups_that_are_bounded_in_bytes(site, monkeypatch):
    monkeypatch.setattr(single_jobs, "GROUP_BYTES", 1000)
    many = [site.post([5] * 200, "ann") for _ in range(8)]
    one = site.post("Hello", "bob")
    for _ in range(2):
        site.dispatcher.prepare_jobs()
    assert one().status == "queued"
    assert [job().status for job in many] == ["queued"] * 2 + ["received"] * 6
