"""Writes CSV in which the user's cells are as they were, and no added cell can run as a formula."""

import codecs
import csv
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any

from prefixq.batches.tables.cells import cell_text
from prefixq.batches.tables.csv_reading import CsvTable, Dialect
from prefixq.batches.tables.table import ExtendedTable, Row
from prefixq.protocol.file_text import UTF_8

SPREADSHEET_DELIMITERS = ",;\t"
FORMULA = re.compile(r"[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
INNER_FORMULA = r'([{delimiters}\r\n][ \0"]*)(?=[=\uff1d]|[+\-@\uff0b\uff0d\uff20][^\r\n]*?(?:\w\(|\||![\w$]))'
"""A formula inside a cell, after a line break or after a delimiter that is not the file's.

A spreadsheet that expects that delimiter starts a new cell there, in spite of any quotes. List items and negative
numbers do not match, unless the rest of their line could call a function or follow a link.
"""
WITHOUT_QUOTES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})
"""How a file without quoting holds what would end a cell."""


def write_csv(extended: ExtendedTable, file: IO[bytes], *, tabs: bool = False) -> None:
    """Writes UTF-8 in the input's dialect. If that was CSV but not plain UTF-8, a byte order mark tells Excel."""
    table = extended.table
    source = table.dialect if isinstance(table, CsvTable) else Dialect()
    dialect = replace(source, delimiter="\t") if tabs else source
    lines = _Lines(dialect, keeps_source=dialect == source)
    if dialect.encoding != UTF_8:
        file.write(codecs.BOM_UTF8)
    if dialect.declared:
        file.write(f"sep={dialect.delimiter}\r\n".encode())
    header = table.header if isinstance(table, CsvTable) else Row(0, table.columns)
    file.write(lines.of(header, extended.added_names))
    for row, added in extended.rows():
        file.write(lines.of(row, added))


class _Lines:
    def __init__(self, dialect: Dialect, *, keeps_source: bool) -> None:
        self._dialect = dialect
        self._keeps_source = keeps_source
        self._buffer = io.StringIO()
        self._writer = csv.writer(self._buffer, delimiter=dialect.delimiter)
        other_delimiters = SPREADSHEET_DELIMITERS.replace(dialect.delimiter, "")
        self._inner_formula = re.compile(INNER_FORMULA.format(delimiters=other_delimiters))

    def of(self, row: Row, added: Sequence[Any]) -> bytes:
        own = row.source if self._keeps_source else None
        if own is None:
            own = self._joined([cell_text(cell) for cell in row.cells])
        line = own + self._dialect.delimiter + self._joined([self._harmless(cell) for cell in added])
        return f"{line}\r\n".encode(errors="replace")

    def _joined(self, cells: list[str]) -> str:
        if not self._dialect.quoted:
            return self._dialect.delimiter.join(cell.translate(WITHOUT_QUOTES) for cell in cells)
        self._buffer.seek(0)
        self._buffer.truncate()
        self._writer.writerow(cells)
        return self._buffer.getvalue().removesuffix("\r\n")

    def _harmless(self, value: Any) -> str:
        """Puts an apostrophe before each formula, which makes a spreadsheet take it as text."""
        text = cell_text(value)
        if isinstance(value, int | float):
            return text
        text = self._inner_formula.sub(r"\1'", text)
        start = text if self._dialect.quoted else text.lstrip('"')  # A spreadsheet takes those for quoting.
        if FORMULA.match(start) and not NUMBER.fullmatch(text):
            return f"'{text}"
        return text
