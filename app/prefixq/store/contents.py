"""The contents of uploaded and result files, in a folder. Their rows are in `files`."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

ABANDONED_SECONDS = 86400


class Contents:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, file_id: str, parts: Iterable[bytes]) -> int:
        """Returns the size. The content is on disk, whole, before any row can point to it."""
        return write_atomically(self._folder / file_id, parts)

    def open(self, file_id: str) -> IO[bytes]:
        return (self._folder / file_id).open("rb")

    def delete(self, file_id: str) -> None:
        (self._folder / file_id).unlink(missing_ok=True)

    def delete_abandoned(self) -> None:
        """Remove what a killed process was writing."""
        for path in self._folder.glob(".*.partial"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                    path.unlink()


def read_parts(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(1 << 20), b"")


def write_atomically(path: Path, parts: Iterable[bytes]) -> int:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            size = sum(map(file.write, parts))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
    return size
