"""The one place where the bytes of a user's file become text. Every function takes a file that can seek.

charset-normalizer names the encoding. The file is then decoded as a stream, so its size does not matter.
"""

import codecs
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO, cast

import charset_normalizer.utils

from prefixq.protocol.json_text import MAX_REQUEST_BYTES

UTF_8 = "utf-8"
UTF_8_WITH_BOM = "utf-8-sig"
UTF_16 = "utf-16"
WESTERN = "cp1252"

BLOCK_BYTES = 1 << 20
UNDECODED = re.compile("[\udc80-\udcff]")
"""Finds the bytes that the error handler "surrogateescape" could not decode."""
ACCENTS_ONLY = re.compile(rb"[\xc0-\xff]{6}|(?<![A-Za-z])[\xc0-\xff]{2,},? [\xc0-\xff]{2,}(?![A-Za-z])")
"""Six in a row, or two such words side by side."""

GZIP_SIGNATURE = b"\x1f\x8b"
BROKEN_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)
UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or run it as a table with --prompt",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Run it as a table with --prompt",
    b"PAR1": "in Parquet. Run it as a table with --prompt",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zX": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    codecs.BOM_UTF32_LE: "in UTF-32. Save it as UTF-8",
    codecs.BOM_UTF32_BE: "in UTF-32. Save it as UTF-8",
}


def unpacked(file: IO[bytes]) -> IO[bytes]:
    """Returns the file's bytes from the start, unpacked if it is gzip. Reading them may raise any of `BROKEN_GZIP`."""
    file.seek(0)
    signature = file.read(len(GZIP_SIGNATURE))
    file.seek(0)
    if signature == GZIP_SIGNATURE:
        return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))
    return file


@contextmanager
def open_text(file: IO[bytes], encoding: str, *, errors: str = "strict", newline: str | None = "") -> Iterator[TextIO]:
    """Yields the file's text from the start, unpacked if it is gzip. The file stays the caller's to close."""
    content = unpacked(file)
    text = io.TextIOWrapper(content, encoding, errors, newline=newline)
    try:
        yield text
    finally:
        if not content.closed:
            text.detach()


def unsupported_format(file: IO[bytes]) -> str | None:
    """Returns the end of the sentence "The file is ...", with the fix, if its signature shows it cannot be read."""
    signature = unpacked(file).read(4)
    if signature in UNSUPPORTED_FORMATS:
        return UNSUPPORTED_FORMATS[signature]
    every_other_byte_is_zero = b"\0\0" in (signature[::2], signature[1::2])
    if len(signature) == 4 and any(signature) and every_other_byte_is_zero:
        return "in UTF-16 without a byte order mark. Save it as UTF-8"
    return None


def marked_encoding(file: IO[bytes]) -> str | None:
    """Returns the encoding that the file's byte order mark declares, or None if it has none."""
    # The library sees only the mark, so that damage further on cannot hide it.
    name, _ = charset_normalizer.utils.identify_sig_or_bom(unpacked(file).read(3))
    return {"utf_8": UTF_8_WITH_BOM, "utf_16": UTF_16}.get(name or "")


def detect_encoding(file: IO[bytes]) -> str | None:
    """Returns `UTF_8` or `WESTERN` for a file without a byte order mark, or None if it is in neither.

    It goes by the first block that is not ASCII, and does not promise that the whole file decodes.
    """
    match = charset_normalizer.from_bytes(
        next(_non_ascii_blocks(file), b""),
        cp_isolation=[UTF_8, WESTERN],
        # Only validity counts. By how tidy the text looks, a short table of prices or symbols is often misread.
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,  # A cell that says "charset=..." declares nothing about the file.
    ).best()
    return codecs.lookup(match.encoding).name if match else None


def holds_utf8_text(file: IO[bytes]) -> bool:
    """Returns whether the file has, anywhere, a non-ASCII character in valid UTF-8."""
    return any(not block.decode(UTF_8, "ignore").isascii() for block in _non_ascii_blocks(file))


def holds_another_alphabet(file: IO[bytes]) -> bool:
    """Returns whether the file, read as `WESTERN`, has words of only accented letters, as Cyrillic gives."""
    return any(ACCENTS_ONLY.search(block) for block in _non_ascii_blocks(file))


def _non_ascii_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yields the blocks that are not all ASCII. Each ends with a line, unless that line is too long for any request."""
    content = unpacked(file)
    while block := content.read(BLOCK_BYTES):
        if not block.isascii():
            yield block + content.readline(MAX_REQUEST_BYTES)
