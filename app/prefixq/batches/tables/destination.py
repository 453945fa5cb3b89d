"""Where an output goes, and the format that its name asks for."""

import gzip
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import IO, cast

from prefixq.batches.errors import OutputError
from prefixq.store.folder import replacing

STANDARD_STREAM = Path("-")
GZIP = ".gz"


class Format(Enum):
    JSON_LINES = auto()
    JSON_ARRAY = auto()
    CSV = auto()
    TSV = auto()
    PARQUET = auto()
    EXCEL = auto()


FORMATS = {
    ".json": Format.JSON_ARRAY,
    ".csv": Format.CSV,
    ".tsv": Format.TSV,
    ".parquet": Format.PARQUET,
    ".pq": Format.PARQUET,
    ".xlsx": Format.EXCEL,
}
OTHER_FORMATS = """
    .7z .arrow .avro .br .bz2 .db .doc .docx .duckdb .feather .h5 .htm .html .ipc .lz4 .numbers .ods .orc .pdf
    .pickle .pkl .rar .sqlite .tar .tgz .xls .xlsb .xlsm .xml .xz .yaml .yml .zip .zst .zstd
""".split()
"""A name that ends so promises what cannot be written. Any name that promises nothing gets JSON Lines."""


class Destination:
    def __init__(self, path: Path) -> None:
        """`-` is standard output. Raises OutputError if the name asks for a format that cannot be written."""
        self.path = path
        self._is_gzip = path.suffix.lower() == GZIP
        self._uncompressed = path.with_suffix("") if self._is_gzip else path
        suffix = self._uncompressed.suffix.lower()
        self.format = FORMATS.get(suffix, Format.JSON_LINES)
        if suffix in OTHER_FORMATS or (self._is_gzip and self.format in (Format.PARQUET, Format.EXCEL)):
            ending = suffix + GZIP * self._is_gzip
            known = ".xlsx or .parquet, or .csv, .tsv, .jsonl or .json with or without .gz"
            raise OutputError(f"cannot write {ending} files; give -o a name that ends in {known}")

    @property
    def is_stream(self) -> bool:
        """Whether it must be appended to and never replaced, as /dev/stdout or a named pipe must."""
        path = self.path
        is_device = path.parts[1:2] == ("dev",) and "shm" not in path.parts
        return path == STANDARD_STREAM or (path.exists() and (is_device or not path.is_file()))

    def check(self, input_path: Path | None = None) -> None:
        """Raises OutputError if it could not be written, or would replace or join the input."""
        path = self.path
        if path.is_dir():
            raise OutputError(f"{path} is a folder; give -o a file name")
        if self.is_stream:
            return
        if input_path and input_path.is_dir() and path.resolve().is_relative_to(input_path.resolve()):
            raise OutputError(f"{path} is in the input folder, where the next run would read it; give -o another place")
        if self.is_file(input_path):
            raise OutputError(f"{path} is the input file; give -o another name")
        folder = path.resolve().parent
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise OutputError(f"cannot write {path}: its folder is missing or read-only")

    def is_file(self, other: Path | None) -> bool:
        return other is not None and other.exists() and self.path.is_file() and self.path.samefile(other)

    def partial(self) -> "Destination":
        """Returns the place for an interrupted run's finished rows: `out.partial.csv` beside `out.csv`."""
        plain = self._uncompressed
        return Destination(plain.with_name(f"{plain.stem}.partial{plain.suffix}{GZIP * self._is_gzip}"))

    def remove_partial(self, input_path: Path) -> None:
        """Removes what an interrupted run has left, unless that has now been the input."""
        if not self.is_stream and not self.partial().is_file(input_path):
            self.partial().path.unlink(missing_ok=True)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yields the file to write to. A regular file appears whole or not at all."""
        with ExitStack() as stack:
            file: IO[bytes]
            if self.path == STANDARD_STREAM:
                file = sys.stdout.buffer
                stack.callback(file.flush)
            elif self.is_stream:
                file = stack.enter_context(self.path.open("ab"))
            else:
                file = stack.enter_context(replacing(self.path.resolve()))
            if self._is_gzip:
                packed = gzip.GzipFile(self._uncompressed.name, "wb", compresslevel=6, fileobj=file, mtime=0)
                file = cast(IO[bytes], stack.enter_context(packed))
            yield file
