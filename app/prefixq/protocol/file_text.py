"""The text of a user's file, whether or not it is compressed, and what it is if it is no text."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

GZIP = b"\x1f\x8b"
BROKEN_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)
OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or export it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Export it as CSV",
    b"PAR1": "in Parquet. Export it as CSV or JSON Lines",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zX": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    codecs.BOM_UTF32_LE: "in UTF-32. Save it as UTF-8",
    codecs.BOM_UTF32_BE: "in UTF-32. Save it as UTF-8",
}


def unpacked(file: IO[bytes]) -> IO[bytes]:
    """From its start. Reading may raise `BROKEN_GZIP`."""
    return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if start_of(file).startswith(GZIP) else file


def start_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    return start


def is_wide(start: bytes) -> bool:
    return start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def other_kind(start: bytes) -> str | None:
    """What a file with these first bytes is, and what to do about it, if it cannot be read."""
    if len(start) == 4 and b"\0\0" in (start[::2], start[1::2]) and start not in OTHER_KINDS and any(start):
        return "in UTF-16 without a byte order mark. Save it as UTF-8"
    return OTHER_KINDS.get(start)


@contextmanager
def decoded(file: IO[bytes], encoding: str, errors: str, newline: str) -> Iterator[IO[str]]:
    """The file stays the caller's to close."""
    text = io.TextIOWrapper(file, encoding, errors, newline=newline)
    try:
        yield text
    finally:
        if not file.closed:
            text.detach()
