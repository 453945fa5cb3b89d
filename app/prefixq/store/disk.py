"""Tells whether a disk is full."""

import errno
import math
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy.exc import DBAPIError

LEAST_FREE_BYTES = 1 << 20
REFUSAL_SECONDS = 20
"""A refused write counts for so long. That is longer than Prometheus usually waits between two scrapes."""
POSTGRES_DISK_FULL = "53100"
# SQLite reports a quota or a limit on a file's size as a failed write.
SQLITE_DISK_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


def is_disk_full(error: BaseException) -> bool:
    """Return whether a write to a file, to SQLite or to Postgres was refused for lack of room."""
    if isinstance(error, DBAPIError):
        return (
            getattr(error.orig, "sqlite_errorcode", None) in SQLITE_DISK_FULL
            or getattr(error.orig, "sqlstate", None) == POSTGRES_DISK_FULL
        )
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def has_no_room(path: Path) -> bool:
    """Return whether the disk that has this path, or will have it, reports next to no free space."""
    for place in (path, *path.parents):
        try:
            usage = shutil.disk_usage(place)
        except OSError:
            continue
        return usage.total > 0 and usage.free < LEAST_FREE_BYTES  # Some network file systems report only zeros.
    return False


def temporary_folder_has_no_room() -> bool:
    try:
        return has_no_room(Path(tempfile.gettempdir()))
    except FileNotFoundError:  # None of the usual folders takes a file.
        return True


class Disk:
    """A disk is full while `probe` says so, and for a short time after it has refused a write all the same.

    No probe sees a quota, or that one file is too large for the space that is left. Any thread may use it.
    """

    def __init__(self, probe: Callable[[], bool] = lambda: False) -> None:
        self._probe = probe
        self._refused_at = -math.inf

    def is_full(self) -> bool:
        return time.monotonic() < self._refused_at + REFUSAL_SECONDS or self._probe()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Note it if the block fails for lack of room."""
        try:
            yield
        except Exception as error:
            if is_disk_full(error) and not self._probe():  # What the probe sees ends as soon as there is room.
                self._refused_at = time.monotonic()
            raise
