"""A file that keeps a little room beside an SQLite database, so that a deletion can be recorded on a full disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

RESERVE_BYTES = 512 << 10


class Reserve:
    """Use it only under the database's write lock, so that no other writer takes the room."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def fill(self) -> None:
        """Take as much of the room as there is. Random bytes take it on a disk that compresses, too."""
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            file.write(os.urandom(max(0, RESERVE_BYTES - file.tell())))

    @contextmanager
    def released(self) -> Iterator[None]:
        self._path.unlink(missing_ok=True)
        try:
            yield
        finally:
            self.fill()
