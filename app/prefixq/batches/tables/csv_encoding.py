"""Settles the encoding of a CSV file, or says what is wrong with it."""

import codecs
from typing import IO

from prefixq.batches.errors import TableError
from prefixq.protocol import file_text
from prefixq.protocol.file_text import UTF_8, UTF_8_WITH_BOM, open_text


def codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # Unlike a lookup, this refuses codecs that are not for text, such as "hex".
    except (LookupError, ValueError):
        raise TableError(f"--encoding {encoding!r} is unknown. Give a name such as cp1251 or shift_jis.") from None
    return codecs.lookup(encoding).name


def csv_encoding(file: IO[bytes], given: str | None) -> str:
    """Returns an encoding in which the whole file is valid. A byte order mark counts for more than `given`."""
    # The mark of UTF-32 starts with that of UTF-16.
    stated = given if given == "utf-32" else file_text.marked_encoding(file) or given
    encoding = stated or file_text.detect_encoding(file)
    # UTF-8 with one damaged byte is mostly valid Windows-1252, in which all its other text would be garbled.
    has_utf8 = stated in (None, UTF_8, UTF_8_WITH_BOM) and file_text.holds_utf8_text(file)
    garbles = has_utf8 and encoding == file_text.WESTERN
    if encoding == file_text.WESTERN and not stated and file_text.holds_another_alphabet(file):
        message = "The file is not UTF-8, and its text is not Western European."
        raise TableError(f"{message} Save it as 'CSV UTF-8', or give --encoding, such as cp1251 for Cyrillic.")
    if encoding and not garbles and _is_valid(file, encoding):
        return encoding
    if has_utf8:
        message = "This line is not valid UTF-8, though other text in the file is. Repair it, or give --encoding."
        raise TableError(message, _first_invalid_utf8_line(file))
    expected = stated or "UTF-8, UTF-16 or Windows-1252"
    raise TableError(f"The file is not valid {expected}. Save it as 'CSV UTF-8', or give the right --encoding.")


def _is_valid(file: IO[bytes], encoding: str) -> bool:
    try:
        with open_text(file, encoding) as text:
            while text.read(file_text.BLOCK_BYTES):
                pass
    except UnicodeError:
        return False
    return True


def _first_invalid_utf8_line(file: IO[bytes]) -> int | None:
    with open_text(file, UTF_8, errors="surrogateescape") as text:
        for number, line in enumerate(text, 1):
            if file_text.UNDECODED.search(line):
                return number
    return None
