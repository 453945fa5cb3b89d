"""A folder at an `sftp://` URL. fsspec's own does not connect again, serve several threads or check a host's key."""

import errno
import io
from contextlib import suppress
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import paramiko

from prefixq.store.disk import Disk
from prefixq.store.partial import PARTIAL, Parts, partial_name
from prefixq.store.sftp_sessions import SftpSessions

BLOCK_BYTES = 1 << 20


class SftpFolder:
    """A `Folder`. Its methods raise ConnectionError while the server cannot be reached."""

    def __init__(self, url: str) -> None:
        """Raises ValueError for a URL that cannot be used. It does not connect yet."""
        parsed = urlsplit(url)
        self._sessions = SftpSessions(parsed)
        self._root = PurePosixPath(unquote(parsed.path))
        self.disk = Disk()

    def open(self, name: str) -> IO[bytes]:
        return io.BufferedReader(_Reader(self._sessions, self._path(name)), BLOCK_BYTES)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def write(self, name: str, parts: Parts) -> int:
        partial = partial_name(name)
        try:
            with self.disk.writing(), self._sessions.borrow() as session:
                _make_folder(session, self._root)
                with session.open(self._path(partial), "wb") as file:
                    size = _write_parts(file, parts)
                _check_whole(session, self._path(partial), size)
                session.posix_rename(self._path(partial), self._path(name))
        except ConnectionError:
            raise  # `delete_partial` removes what is left.
        except Exception:
            with suppress(OSError):
                self.delete(partial)
            raise
        return size

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._sessions.borrow() as session:
            session.remove(self._path(name))

    def names(self) -> list[str]:
        return [entry.filename for entry in self._entries()]

    def delete_partial(self, older_than: float) -> None:
        for entry in self._entries():
            if entry.filename.endswith(PARTIAL) and entry.st_mtime < older_than:
                self.delete(entry.filename)

    def _entries(self) -> list[paramiko.SFTPAttributes]:
        with suppress(FileNotFoundError), self._sessions.borrow() as session:
            return list(session.listdir_attr(str(self._root)))
        return []

    def _path(self, name: str) -> str:
        return str(self._root / name)


class _Reader(io.RawIOBase):
    """Holds a connection only while it reads, so that an open file outlasts a restart of the server."""

    def __init__(self, sessions: SftpSessions, path: str) -> None:
        self._sessions = sessions
        self._path = path
        self._position = 0
        with sessions.borrow() as session:
            self._size: int = session.stat(path).st_size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        block = self._read(len(buffer))
        buffer[: len(block)] = block
        return len(block)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._read(8 * BLOCK_BYTES), b""))

    def _read(self, most: int) -> bytes:
        if self._position >= self._size:
            return b""
        with self._sessions.borrow() as session, session.open(self._path, "rb") as file:
            count = min(most, file.stat().st_size - self._position)  # The file may have been cut short meanwhile.
            # Unlike `read`, this asks for all of the block's packets before it waits for the first.
            block = b"".join(file.readv([(self._position, count)])) if count > 0 else b""
        self._position += len(block)
        return block


def _make_folder(session: paramiko.SFTPClient, folder: PurePosixPath) -> None:
    try:
        session.stat(str(folder))
    except FileNotFoundError:
        _make_folder(session, folder.parent)
        try:
            session.mkdir(str(folder))
        except PermissionError:
            raise
        except OSError:
            session.stat(str(folder))  # Another process may have made it.


def _write_parts(file: paramiko.SFTPFile, parts: Parts) -> int:
    """Return the size, once the server has confirmed every write."""
    size = 0
    pending = bytearray()
    for part in parts:
        size += len(part)
        pending += part
        if len(pending) >= BLOCK_BYTES:
            _write_block(file, bytes(pending))
            pending.clear()
    _write_block(file, bytes(pending))
    return size


def _write_block(file: paramiko.SFTPFile, block: bytes) -> None:
    """paramiko loses the errors of pipelined writes unless one that waits comes after them, so the last byte waits."""
    try:
        file.set_pipelined(True)
        file.write(block[:-1])
        file.set_pipelined(False)
        file.write(block[-1:])
    except OSError as error:
        if error.errno is None and not isinstance(error, TimeoutError):
            raise _no_room(str(error)) from None
        raise


def _check_whole(session: paramiko.SFTPClient, path: str, size: int) -> None:
    """A server that buffers writes refuses them only when the file is closed, and paramiko hides that error."""
    with suppress(FileNotFoundError):
        if session.stat(path).st_size == size:
            return
    raise _no_room("it did not keep the whole file")


def _no_room(reason: str) -> OSError:
    """The protocol has no code for a full disk, which is the likeliest reason that an open file takes no data."""
    return OSError(errno.ENOSPC, f"the SFTP server refused a write ({reason}); its disk is probably full")
