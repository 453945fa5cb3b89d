"""A flat set of named objects: a local folder, or one at an SFTP or fsspec URL."""

import errno
import os
import re
import shutil
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Protocol

from prefixq.store.database import StoreError
from prefixq.store.disk import Disk, has_no_room
from prefixq.store.partial import PARTIAL, Parts, partial_name


class Folder(Hashable, Protocol):
    disk: Disk

    def open(self, name: str) -> IO[bytes]:
        """Raises FileNotFoundError, as `read` does."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, parts: Parts) -> int:
        """Returns the size. A reader sees all of the object or none of it."""

    def delete(self, name: str) -> None:
        """Does nothing if it is gone already."""

    def names(self) -> list[str]: ...

    def delete_partial(self, older_than: float) -> None:
        """Remove what a process was writing when it was killed. Takes a time in seconds since 1970."""


def open_folder(url: str, *, expendable: bool = False) -> Folder:
    """Open a path or a URL. An `expendable` folder is not synced, and refuses writes when its disk is nearly full."""
    if "://" not in url or url.startswith("file://"):
        return LocalFolder(Path(url.removeprefix("file://")).expanduser(), expendable)
    if url.startswith(("sftp://", "ssh://")):
        return _open_sftp(url)
    return RemoteFolder(url)


def _open_sftp(url: str) -> Folder:
    try:
        from prefixq.store.sftp_folder import SftpFolder

        return SftpFolder(url)
    except ImportError as error:
        raise StoreError(f"{without_password(url)} cannot be used ({error}); pip install paramiko") from None
    except ValueError:  # Its text may quote a part of the password.
        raise StoreError("an SFTP URL has no host or a wrong port; give one like sftp://user@host/folder") from None


def without_password(url: str) -> str:
    return re.sub(r"(://[^:/@]*):[^/]*@", r"\1:***@", url)


class LocalFolder:
    SPARED_BYTES = 256 << 20

    def __init__(self, path: Path, expendable: bool) -> None:
        self._path = path.absolute()
        self._expendable = expendable
        self.disk = Disk(lambda: has_no_room(self._path))

    def open(self, name: str) -> IO[bytes]:
        return (self._path / name).open("rb")

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def write(self, name: str, parts: Parts) -> int:
        with self.disk.writing():
            self._path.mkdir(parents=True, exist_ok=True)
            if self._expendable and shutil.disk_usage(self._path).free < self.SPARED_BYTES:
                raise OSError(errno.ENOSPC, "the disk is nearly full", str(self._path))
            return write_atomically(self._path / name, parts, sync=not self._expendable)

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def names(self) -> list[str]:
        return os.listdir(self._path) if self._path.is_dir() else []

    def delete_partial(self, older_than: float) -> None:
        for path in self._path.glob(f".*{PARTIAL}"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < older_than:
                    path.unlink()


class RemoteFolder:
    def __init__(self, url: str) -> None:
        import fsspec

        try:
            self._system, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            fix = "; pip install s3fs" if url.startswith("s3") else ""
            raise StoreError(f"{without_password(url)} cannot be used ({error}){fix}") from None
        self._root = root.rstrip("/")
        self.disk = Disk()
        self._is_object_store = url.partition(":")[0] in ("s3", "gs", "gcs", "abfs", "az")
        """An object store has no folders, and shows an object only once it is whole."""

    def open(self, name: str) -> IO[bytes]:
        file: IO[bytes] = self._system.open(f"{self._root}/{name}", "rb", block_size=8 << 20)
        return file

    def read(self, name: str) -> bytes:
        return bytes(self._system.cat_file(f"{self._root}/{name}"))

    def write(self, name: str, parts: Parts) -> int:
        with self.disk.writing():
            return self._write(name, parts)

    def _write(self, name: str, parts: Parts) -> int:
        path = f"{self._root}/{name}"
        target = path
        if not self._is_object_store:
            self._system.makedirs(self._root, exist_ok=True)
            target = f"{self._root}/{partial_name(name)}"
        file = self._system.open(target, "wb", block_size=16 << 20)
        size = 0
        try:
            for part in parts:
                file.write(part)
                size += len(part)
        except BaseException:
            with suppress(Exception):  # Closing would commit what there is.
                file.discard()
                file.closed = True
            raise
        file.close()
        if target != path:
            self._system.mv(target, path)
        return size

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.rm_file(f"{self._root}/{name}")

    def names(self) -> list[str]:
        try:
            return [path.rpartition("/")[2] for path in self._system.ls(self._root, detail=False)]
        except FileNotFoundError:
            return []

    def delete_partial(self, older_than: float) -> None:
        if self._is_object_store:
            return
        for name in self.names():
            if name.endswith(PARTIAL) and self._system.modified(f"{self._root}/{name}").timestamp() < older_than:
                self.delete(name)


def read_parts(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(1 << 20), b"")


def write_atomically(path: Path, parts: Parts, *, sync: bool = True) -> int:
    """Write a file as `replacing` does, and return its size."""
    with replacing(path, sync=sync) as file:
        return sum(map(file.write, parts))


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[IO[bytes]]:
    """Yield a file that appears at `path` whole or not at all. With `sync`, it survives a power cut."""
    partial = path.with_name(partial_name(path.name))
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if sync:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
