"""A database that refuses writes for lack of room, by a limit that free space does not show."""

import resource
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from prefixq.api.files import delete_file
from prefixq.protocol.errors import RequestError
from prefixq.store import batches, disk, files
from prefixq.store.database import Database, default_url
from prefixq.store.folder import open_folder
from prefixq.store.reserve import RESERVE_BYTES
from tests.support.queues import Queue


@pytest.fixture
def sqlite(tmp_path):
    with closing(Database(default_url(tmp_path))) as database:
        database.migrate()
        yield database


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def add_file(queue, name):
    queue.do(files.add, name, None, scope="", tenant="default", filename="", purpose="batch", bytes=1)


def test_a_refused_write_marks_the_disk_as_full_for_a_while_and_another_error_does_not(database, monkeypatch):
    if database.url.startswith("sqlite"):
        refusal = ["PRAGMA max_page_count = 1", "CREATE TABLE more AS SELECT zeroblob(1000000)"]
        other = "SELECT * FROM missing"
    else:
        refusal = ["DO $$ BEGIN RAISE disk_full; END $$"]
        other = "DO $$ BEGIN RAISE too_many_connections; END $$"

    def failure(statements):
        with pytest.raises(OperationalError) as raised, database.write() as connection:
            [connection.execute(text(statement)) for statement in statements]
        return raised.value

    assert (disk.is_disk_full(failure([other])), database.disk.is_full()) == (False, False)
    assert (disk.is_disk_full(failure(refusal)), database.disk.is_full()) == (True, True)
    monkeypatch.setattr(disk, "REFUSAL_SECONDS", 0)
    assert not database.disk.is_full()


@pytest.mark.parametrize("in_use", [False, True])
def test_a_file_is_deleted_although_sqlites_log_cannot_grow_and_a_batch_keeps_its_input(sqlite, tmp_path, in_use):
    queue = Queue(sqlite)
    service = SimpleNamespace(database=sqlite, contents=open_folder(str(tmp_path / "files")))
    service.contents.write("file-a", [b"x"])
    add_file(queue, "file-a")
    if in_use:
        queue.do(batches.create, "", "file-a")

    with file_size_limit((tmp_path / "prefixq.db-wal").stat().st_size):
        with pytest.raises(OperationalError):
            add_file(queue, "file-b")
        assert sqlite.disk.is_full()
        assert delete_file("file-a", service, "default")["deleted"]
    with pytest.raises(RequestError, match="no file"):
        queue.do(files.get, "default", "file-a")
    assert service.contents.names() == (["file-a"] if in_use else [])


def test_the_reserve_is_free_only_while_the_write_that_needs_it_lasts(sqlite, tmp_path):
    reserve = tmp_path / "prefixq.db.reserve"
    assert reserve.stat().st_size == RESERVE_BYTES
    with sqlite.write(use_reserve=True):
        assert not reserve.exists()
    assert reserve.stat().st_size == RESERVE_BYTES
