"""A folder of text files as a table, with the columns `path` and `text`."""

import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from prefixq.batches.tables.table import Row, Table
from prefixq.protocol.file_text import BROKEN_GZIP, UTF_8, marked_encoding, open_text
from prefixq.protocol.json_text import MAX_REQUEST_BYTES


class FolderTable(Table):
    """It has a row for each file at any depth, in the order of their paths. Hidden files and folders are left out."""

    def __init__(self, folder: Path, encoding: str | None, copy: IO[bytes]) -> None:
        """Reads the files into `copy`, so that later edits change nothing. Raises OSError for a closed folder."""
        self.columns = ["path", "text"]
        self._copy = copy
        for path in sorted(_visible_files(folder)):
            text, problem = _read(path, encoding or UTF_8)
            copy.write(f"{json.dumps([path.relative_to(folder).as_posix(), text, problem])}\n".encode())

    def rows(self, used: Collection[int] | None = None) -> Iterator[Row]:
        self._copy.seek(0)
        for number, line in enumerate(self._copy, 1):
            *cells, problem = json.loads(line)
            yield Row(number, cells, problem=problem)


def _visible_files(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in visible:
        if entry.is_dir(follow_symlinks=False):
            yield from _visible_files(Path(entry.path))
        elif entry.is_file():
            yield Path(entry.path)


def _read(path: Path, encoding: str) -> tuple[str | None, str | None]:
    """Returns the file's text, or else why it has none."""
    try:
        with path.open("rb") as file, open_text(file, marked_encoding(file) or encoding, newline=None) as stream:
            text = stream.read(MAX_REQUEST_BYTES + 1)
    except (UnicodeError, *BROKEN_GZIP):
        return None, f"The file is not text in {encoding}. Remove it, or give --encoding."
    except OSError as error:
        return None, f"The file cannot be read: {error.strerror}."
    if "\0" in text:
        return None, "The file is not text. Remove it."
    if len(text) > MAX_REQUEST_BYTES:
        return None, f"The file has more than {MAX_REQUEST_BYTES:,} characters. Split it."
    return text, None
