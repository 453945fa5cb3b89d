import gzip
import threading

import pytest

from prefixq_worker.dispatch import end, fairness, lines, open_batches, task
from tests.support.processes import jsonl, line, until

CONTENT = jsonl([line(f"in-{number}", [5]) for number in range(60)])
DAMAGES = {
    "cut at a line": lambda content: b"".join(content.splitlines(keepends=True)[:40]),
    "cut in a line": lambda content: content[:-20],
    "emptied": lambda content: b"",
    "one token changed": lambda content: b"[6]".join(content.rsplit(b"[5]", 1)),
}


@pytest.fixture
def begun(site, monkeypatch):
    """A batch of 60 lines, of which 20 are jobs and some have finished."""
    monkeypatch.setattr(lines, "HOLD_SECONDS", -1)
    batch = site.submit("in", CONTENT)
    site.slices_until(lambda: batch().prepared == 20)
    site.answer(5)
    return batch


def restart(site):
    site.dispatcher.stop()
    site.restart()


def ending(site, batch):
    """Return the status and the errors' codes, once it is checked that all finished results are in the output."""
    batch = batch()
    assert len(site.lines(batch.output_file_id)) == batch.completed > 0
    assert len(site.lines(batch.error_file_id)) == batch.failed == batch.total - batch.completed
    return batch.status, [error["code"] for error in batch.errors or ()]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_batch_whose_file_is_damaged_in_mid_run_ends_with_its_results_and_the_cause(site, begun, damage):
    (site.path / "in").write_bytes(DAMAGES[damage](CONTENT))
    site.settle()
    assert ending(site, begun) == ("failed", ["file_damaged"])
    assert f"Of its 60 requests, the last {60 - begun().total} were never read" in begun().errors[0]["message"]


def test_a_batch_of_an_older_schema_has_no_checksums_and_still_notices_a_cut(site, begun):
    site.set(begun, input_checksums=None)
    restart(site)
    site.slices_until(lambda: begun().prepared > 20)
    (site.path / "in").write_bytes(CONTENT[:-20])
    site.settle()
    assert ending(site, begun) == ("failed", ["file_damaged"])


def test_a_file_that_was_cut_before_it_was_validated_is_refused(site):
    batch = site.submit("in", CONTENT)
    (site.path / "in").write_bytes(DAMAGES["cut at a line"](CONTENT))
    site.settle()
    assert (batch().status, batch().errors[0]["code"]) == ("failed", "file_damaged")


@pytest.mark.parametrize(
    ("state", "end", "expected"),
    [
        ("whole", "expire", ("expired", [])),
        ("gone", "cancel", ("cancelled", ["file_not_found"])),
        ("cut", "cancel", ("cancelled", ["file_damaged"])),
        ("a folder", "expire", ("expired", ["file_unreadable"])),
    ],
)
def test_no_state_of_its_file_keeps_a_batch_from_being_cancelled_or_expiring(site, begun, state, end, expected):
    path = site.path / "in"
    if state == "cut":
        path.write_bytes(CONTENT[:100])
    elif state != "whole":
        path.unlink()
    if state == "a folder":
        path.mkdir()
    getattr(site, end)(begun)
    site.settle()
    assert ending(site, begun) == expected
    assert begun().total == (60 if state == "whole" else 20)


def test_a_batch_whose_file_never_answers_can_be_cancelled(site, begun, monkeypatch):
    monkeypatch.setattr(task, "STALL_SECONDS", 0.1)
    released = threading.Event()
    site.folder.open = lambda name, real=site.folder.open: released.wait(60) and real(name)
    site.cancel(begun)
    until(lambda: site.settle() or begun().status == "cancelled", 30)
    released.set()
    assert ending(site, begun) == ("cancelled", ["file_unreadable"])


def test_a_cancelled_batch_loses_no_line_while_it_is_the_database_that_stalls(site, begun, monkeypatch):
    def end_open_jobs(*arguments, real=end._end_open_jobs):
        released.wait(60)
        real(*arguments)

    released = threading.Event()
    monkeypatch.setattr(end, "_end_open_jobs", end_open_jobs)
    monkeypatch.setattr(task, "STALL_SECONDS", 0.1)
    site.cancel(begun)
    for _ in range(2):
        site.dispatcher.advance_batches()
    monkeypatch.setattr(task, "STALL_SECONDS", 60)
    released.set()
    until(lambda: site.settle() or begun().status == "cancelled", 30)
    assert (ending(site, begun), begun().total) == (("cancelled", []), 60)


def test_a_batch_whose_file_is_away_waits_for_it(site, monkeypatch):
    batch = site.submit("in", gzip.compress(CONTENT))
    site.slices_until(lambda: batch().prepared)
    restart(site)
    (site.path / "in").rename(site.path / "away")
    site.settle()
    assert (batch().status, batch().crashes, type(site.dispatcher.last_error)) == ("in_progress", 0, FileNotFoundError)
    (site.path / "away").rename(site.path / "in")
    site.set(batch, retry_at=0)
    site.settle()
    assert (batch().prepared, site.dispatcher.last_error) == (60, None)


def test_a_batch_can_be_cancelled_and_expires_while_it_is_validated(site):
    cancelled, expired = site.submit("one", 200), site.submit("two", 200)
    for _ in range(2):
        site.dispatcher.advance_batches()
    site.cancel(cancelled)
    site.expire(expired)
    assert site.slices_until(lambda: (cancelled().status, expired().status) == ("cancelled", "expired")) == 2
    assert site.queue.column("pk") == []


def test_a_window_that_ends_after_the_last_result_changes_nothing(site):
    batch = site.submit("in", 1)
    site.settle()
    site.answer(1)
    site.expire(batch)
    site.settle()
    assert batch().status == "completed"


@pytest.mark.parametrize("hangs", [False, True])
def test_result_files_that_cannot_be_written_are_tried_for_a_day_and_after_a_restart(site, monkeypatch, hangs):
    released = threading.Event()

    def write(name, parts):
        if hangs:
            monkeypatch.setattr(task, "STALL_SECONDS", 0.1)
            released.wait(60)
        raise OSError("No space left on device")

    site.folder.write = write
    batch = site.submit("in", 1)
    site.settle()
    site.answer(1)
    monkeypatch.setattr(fairness, "PATIENCE_SECONDS", 0.01)
    site.settle()
    assert batch().status == "finalizing"
    site.set(batch, retry_at=0, finalizing_at=batch().now - open_batches.FINALIZING_SECONDS - 1)
    site.settle()
    assert batch().status == "finalizing"
    monkeypatch.setattr(open_batches, "STARTING_SECONDS", 0)
    site.set(batch, retry_at=0)
    site.settle()
    released.set()
    assert (batch().status, batch().errors[0]["code"], batch().completed) == ("failed", "output_not_written", 1)
