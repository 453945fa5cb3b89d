"""Tells a file's format by its content, and reads it as a table."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import IO

from prefixq.batches.errors import TableError
from prefixq.batches.tables.csv_encoding import codec_name, csv_encoding
from prefixq.batches.tables.csv_reading import CsvTable
from prefixq.batches.tables.json_rows import read_json_array, read_json_lines
from prefixq.batches.tables.table import Table
from prefixq.protocol import file_text

PARQUET_SIGNATURE = b"PAR1"
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
START_OF_JSON = re.compile(r'\s*(?:(?P<object>\{\s*["}])|(?P<array>\[\s*(?:[{"]|\]\s*$)))')
REMARKS = re.compile(r"(?:\s*(?:#|//|```).*\n)+")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a user may say of a file where it cannot be told."""

    encoding: str | None = None
    """Of a CSV file or of text files, if they have no byte order mark."""
    sheet: str | None = None
    """A name, or a number from 1."""
    header_row: int | None = None
    """The line of a CSV file, or the row of a sheet. It counts from 1."""


def read_table(file: IO[bytes], wanted: Collection[str], options: ReadOptions) -> Table:
    """Returns the table in a seekable file, which must stay open while the table is used. Raises TableError.

    The `wanted` columns help to tell its delimiter, its sheet and its header.
    """
    encoding = codec_name(options.encoding) if options.encoding else None
    file.seek(0)
    signature = file.read(4)
    # The libraries for these two take long to import.
    if signature in WORKBOOK_SIGNATURES:
        from prefixq.batches.tables.workbook_reading import WorkbookTable

        return WorkbookTable(file, wanted, options.sheet, options.header_row)
    if options.sheet is not None:
        raise TableError("--sheet is for workbooks, and this file is none.")
    if signature == PARQUET_SIGNATURE:
        from prefixq.batches.tables.parquet import ParquetTable

        _refuse_header_row(options)
        return ParquetTable(file)
    try:
        return _read_text(file, wanted, options, encoding)
    except file_text.BROKEN_GZIP:
        raise TableError("The file starts as gzip but is damaged or cut off. Compress it again.") from None


def _read_text(file: IO[bytes], wanted: Collection[str], options: ReadOptions, encoding: str | None) -> Table:
    if file_text.unpacked(file).read(4) in (PARQUET_SIGNATURE, *WORKBOOK_SIGNATURES):
        raise TableError("The file is a workbook or Parquet inside gzip. Unpack it.")
    told_to_expect_wide_text = encoding is not None and encoding.startswith(("utf-16", "utf-32"))
    unsupported = file_text.unsupported_format(file)
    if unsupported and not told_to_expect_wide_text:
        raise TableError(f"The file is {unsupported}.")
    with file_text.open_text(file, file_text.marked_encoding(file) or file_text.UTF_8, errors="replace") as text:
        start = text.read(256)
    remarks = REMARKS.match(start)
    if remarks and START_OF_JSON.match(start, remarks.end()):
        raise TableError("The file's JSON has a comment or a Markdown fence above it. Remove all that is not JSON.")
    json_start = START_OF_JSON.match(start)
    if json_start is None:
        return CsvTable(file, wanted, csv_encoding(file, encoding), options.header_row)
    _refuse_header_row(options)
    return read_json_array(file) if json_start["array"] else read_json_lines(file)


def _refuse_header_row(options: ReadOptions) -> None:
    if options.header_row is not None:
        raise TableError("--header-row is for CSV files and workbooks, and this file is neither.")
