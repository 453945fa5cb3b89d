"""The one place where the bytes of a user's file become text. Every function takes a file that can seek.

charset-normalizer says which encodings fit. Its answer only names a codec: the file is then decoded as a stream, so
its size does not matter.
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

import charset_normalizer

from prefixq.protocol.json_text import MAX_REQUEST_BYTES

UTF_8 = "utf-8"
UTF_8_WITH_BOM = "utf-8-sig"
UTF_16 = "utf-16"
WESTERN = "cp1252"
CYRILLIC = "cp1251"

BLOCK_BYTES = 1 << 20
SAMPLE_BYTES = 16 << 10
WORD = re.compile(rb"[A-Za-z\x80-\xff]+")
POSSIBLE_UTF8_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{1,3}")
UNDECODED = re.compile("[\udc80-\udcff]")
"""Finds the bytes that the error handler "surrogateescape" could not decode."""

GZIP_SIGNATURE = b"\x1f\x8b"
BROKEN_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)
UNSUPPORTED_FORMATS = {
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
    start = unpacked(file).read(3)
    # Each sample is as long as the mark, so that damage further on cannot hide it.
    for sample, candidate, encoding in ((start[:2], UTF_16, UTF_16), (start, UTF_8, UTF_8_WITH_BOM)):
        if any(reading.bom for reading in _readings(sample, candidate).values()):
            return encoding
    return None


def detect_encoding(file: IO[bytes]) -> str | None:
    """Returns `UTF_8` or `WESTERN` for a file without a byte order mark, or None if it is in neither.

    The result does not promise that the whole file decodes. A file with any UTF-8 text in it counts as UTF-8, so that
    its other bytes are reported as damage and none of it is garbled.
    """
    readings = _readings(_sample(file), UTF_8, WESTERN, CYRILLIC)
    if UTF_8 in readings or holds_utf8_text(file):
        return UTF_8
    if WESTERN not in readings:
        return None
    # A Cyrillic reading that is tidier and in a known language shows another alphabet. It is not taken itself, since
    # Greek looks the same. Without the language, one accented letter would be enough to refuse a Western file.
    cyrillic = readings.get(CYRILLIC)
    if cyrillic is not None and cyrillic.coherence > 0 and cyrillic.chaos < readings[WESTERN].chaos:
        return None
    return WESTERN


def holds_utf8_text(file: IO[bytes]) -> bool:
    """Returns whether the file has, anywhere, a non-ASCII character in valid UTF-8."""
    for block in _non_ascii_blocks(file):
        pieces = set(POSSIBLE_UTF8_CHARACTER.findall(block))
        if any(_readings(piece, UTF_8) for piece in pieces):
            return True
    return False


def _readings(sample: bytes, *candidates: str) -> dict[str, charset_normalizer.CharsetMatch]:
    """Returns those of the `candidates` that can decode the sample, each with the library's scores for its text."""
    matches = charset_normalizer.from_bytes(
        sample,
        cp_isolation=list(candidates),
        steps=1,
        chunk_size=SAMPLE_BYTES,
        threshold=math.inf,  # A table of codes, prices or symbols is untidy in its right encoding too.
        language_threshold=0.3,  # At the default, a list of accented letters passes for Russian.
        preemptive_behaviour=False,  # A cell that says "charset=..." declares nothing about the file.
    )
    return {codecs.lookup(name).name: match for match in matches for name in match.could_be_from_charset}


def _sample(file: IO[bytes]) -> bytes:
    """Returns the distinct words of the first lines that are not ASCII, wherever in the file they are.

    Other lines say nothing about the encoding, and a word that is repeated in every row would pass for a language.
    """
    words: list[bytes] = []
    sampled_bytes = 0
    lines = (line for block in _non_ascii_blocks(file) for line in block.splitlines() if not line.isascii())
    for line in lines:
        words += WORD.findall(line)
        sampled_bytes += len(line)
        if sampled_bytes >= SAMPLE_BYTES:
            break
    return b" ".join(dict.fromkeys(words))


def _non_ascii_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yields the blocks that are not all ASCII. Each ends with a line, unless that line is too long for any request."""
    content = unpacked(file)
    while block := content.read(BLOCK_BYTES):
        if not block.isascii():
            yield block + content.readline(MAX_REQUEST_BYTES)
