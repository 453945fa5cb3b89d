"""Files on a real SFTP server."""

import gzip
import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prefixq.store.database import StoreError
from prefixq.store.disk import is_disk_full
from prefixq.store.folder import open_folder
from tests.support.servers import Sftp

CONTENT = random.Random(0).randbytes((1 << 20) + 70_000)


@pytest.fixture(scope="module")
def running():
    with Sftp() as server:
        yield server


@pytest.fixture
def sftp(running, monkeypatch):
    running.log_in(monkeypatch)
    return running


@pytest.fixture
def place(sftp, tmp_path):
    """A folder that does not exist yet, and its path on the server."""
    path = f"{tmp_path.name}/a b"
    return open_folder(sftp.url(path)), sftp.root / path


def test_objects_are_written_read_listed_replaced_and_deleted(place):
    folder, path = place
    assert folder.names() == []
    assert folder.write("a", [CONTENT[:5], memoryview(CONTENT)[5:]]) == len(CONTENT)
    assert folder.read("a") == (path / "a").read_bytes() == CONTENT
    with folder.open("a") as file:
        assert file.read(3) == CONTENT[:3]
        assert (file.seek(-10, io.SEEK_END), file.read()) == (len(CONTENT) - 10, CONTENT[-10:])
    folder.write("a", [gzip.compress(b"one\ntwo\n")])
    with gzip.open(folder.open("a"), "rt") as lines:
        assert list(lines) == ["one\n", "two\n"]
    assert (folder.write("empty", []), folder.read("empty"), sorted(folder.names())) == (0, b"", ["a", "empty"])

    folder.delete("a")
    folder.delete("a")
    for opening in (folder.open, folder.read):
        with pytest.raises(FileNotFoundError):
            opening("a")


@pytest.mark.slow
def test_a_write_that_fails_leaves_nothing_and_what_a_killed_process_left_goes_when_it_is_old(place):
    def parts():
        yield CONTENT
        raise KeyError

    folder, path = place
    with pytest.raises(KeyError):
        folder.write("a", parts())
    assert folder.names() == []
    (path / ".a.1234.partial").touch()
    folder.delete_partial(time.time() - 3600)
    assert folder.names() == [".a.1234.partial"]
    folder.delete_partial(time.time() + 3600)
    assert folder.names() == []


@pytest.mark.slow
def test_a_write_that_the_server_has_no_room_for_fails_as_a_full_disk(place):
    folder, _ = place
    with pytest.raises(OSError, match="disk") as refusal:
        folder.write("a", [bytes(Sftp.FILE_BYTES), b"x"])
    assert (is_disk_full(refusal.value), folder.disk.is_full(), folder.names()) == (True, True, [])


@pytest.mark.slow
def test_threads_share_a_folder(place):
    def write_and_read(number):
        folder.write(str(number), [CONTENT[number:100_000]])
        return folder.read(str(number))

    folder, _ = place
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(write_and_read, range(9))) == [CONTENT[number:100_000] for number in range(9)]


@pytest.mark.slow
def test_an_open_file_outlasts_a_restart_of_the_server(sftp, place):
    folder, _ = place
    folder.write("a", [CONTENT])
    with folder.open("a") as file:
        start = file.read(10)
        sftp.stop()
        try:
            with pytest.raises(ConnectionError, match=f"SFTP server 127.0.0.1:{sftp.port}"):
                folder.names()
        finally:
            sftp.start()
        assert start + file.read() == CONTENT


@pytest.mark.slow
def test_a_new_hosts_key_is_recorded_and_another_key_is_then_refused(sftp, place):
    known_hosts = Path("~/.ssh/known_hosts").expanduser()
    host_key, other_key = sftp.host_key, sftp.user_key
    known_hosts.write_text(f"@cert-authority *.example.com {other_key}")
    assert place[0].names() == []
    assert known_hosts.read_text().splitlines()[1:] == [f"[127.0.0.1]:{sftp.port} {host_key}"]

    known_hosts.write_text(known_hosts.read_text().replace(host_key, other_key))
    with pytest.raises(ConnectionError, match="known_hosts"):
        open_folder(sftp.url("")).names()
    known_hosts.unlink()


@pytest.mark.slow
def test_a_password_works_too_and_no_error_shows_it(sftp):
    assert open_folder(sftp.url("empty", sftp.PASSWORD)).names() == []
    with pytest.raises(ConnectionError, match="password") as refused:
        open_folder(sftp.url("empty", "secret")).names()
    with pytest.raises(StoreError, match="sftp://user@host/folder") as malformed:
        open_folder("sftp://user:secret@/folder")
    assert "secret" not in f"{refused.value} {malformed.value}"
