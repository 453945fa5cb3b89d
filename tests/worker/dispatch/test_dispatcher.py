import threading

import pytest

from prefixq.store import batches, files, models
from prefixq.store.folder import open_folder
from prefixq_worker.dispatch.dispatcher import Dispatcher
from tests.support.processes import jsonl, line, until
from tests.support.tiny_models import tokenizer_metadata


@pytest.fixture
def submit(queue, tmp_path):
    queue.do(models.publish, "", models.ModelInfo("default", "g", 4096, 16, tokenizer_metadata()))

    def submit(name, count):
        (tmp_path / name).write_bytes(jsonl([line(str(n), [5]) for n in range(count)]))
        queue.do(files.add, name, None, scope="", filename="", purpose="batch", bytes=0)
        batch = queue.do(batches.create, "", name)
        return lambda: queue.do(batches.by_key, batch.pk)

    return submit


def test_a_file_that_is_slow_to_read_holds_up_no_other_batch(queue, submit, tmp_path):
    folder, released = open_folder(str(tmp_path)), threading.Event()
    folder.open = lambda name, real=folder.open: (name != "huge" or released.wait(60)) and real(name)
    dispatcher, huge, small = Dispatcher(queue.database, folder, "", None), submit("huge", 3), submit("small", 3)
    until(lambda: dispatcher.advance_batches() and small().prepared == 3, 20)
    assert huge().status == "validating"
    released.set()
    until(lambda: dispatcher.advance_batches() and huge().prepared == 3, 20)


def test_a_batch_whose_file_is_gone_waits_for_it_and_can_be_cancelled(queue, submit, tmp_path):
    dispatcher, batch = Dispatcher(queue.database, open_folder(str(tmp_path)), "", None), submit("in", 600)
    until(lambda: dispatcher.advance_batches() and batch().prepared, 20)
    (tmp_path / "in").unlink()
    restarted = Dispatcher(queue.database, open_folder(str(tmp_path)), "", None)
    assert (restarted.advance_batches(), type(restarted.last_error)) == (False, FileNotFoundError)
    queue.do(batches.cancel, "default", batch().id)
    until(lambda: not restarted.advance_batches(), 20)
    assert (batch().status, batch().failed, batch().errors[0]["code"]) == ("cancelled", batch().total, "file_not_found")
