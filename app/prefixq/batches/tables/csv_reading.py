"""Reads a CSV file as spreadsheets and other programs write it. It streams."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import IO, NamedTuple

from prefixq.batches.errors import TableError
from prefixq.batches.tables.header import SAMPLE_ROWS, find_header, likeliest_header, names_found, notice_of_rows_above
from prefixq.batches.tables.table import ABSENT, Row, Table
from prefixq.protocol.file_text import UTF_8, open_text

DELIMITERS = ",;\t|"
DELIMITER_DECLARATION = re.compile(r"sep=(.)\r?\n")
MAX_CELL = 1 << 28
"""In characters."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    delimiter: str = ","
    encoding: str = UTF_8
    declared: bool = False
    """Whether the file starts with a `sep=` line, which is how Excel names the delimiter."""
    quoted: bool = True
    """If not, a quote is only text: many programs write tab-separated cells as they are."""


class _Fit(NamedTuple):
    """How well a delimiter fits a file. Of two fits, the greater is the better."""

    wanted_columns_found: int = 0
    header_comes_first: bool = False
    has_several_columns: bool = False
    rows_match_header: bool = False
    columns: int = 0


class CsvTable(Table):
    """Rows without any text are skipped."""

    unit = "line"

    def __init__(self, file: IO[bytes], wanted: Collection[str], encoding: str, header_line: int | None) -> None:
        """The `wanted` columns tell the delimiter, and the header if no line is given for it. Raises TableError."""
        csv.field_size_limit(MAX_CELL)
        self._file = file
        self._first_line = header_line or 1
        self.dialect = self._choose_delimiter(wanted, encoding)
        if header_line is None:
            self._first_line = self._header_line(wanted)
        if self.dialect.delimiter == "\t":
            self.dialect = self._choose_quoting(self.dialect)
        self.header = next(self._records(self.dialect), Row(0, []))
        self.columns = [name.strip() for name in self.header.cells]

    def rows(self, used: Collection[int] | None = None) -> Iterator[Row]:
        width = len(self.columns)
        for row in islice(self._records(self.dialect), 1, None):
            cells = row.cells
            if any(cells[width:]):
                message = f"The row has {len(cells)} cells, and the header has {width}."
                fix = f"Put text that holds {self.dialect.delimiter!r} in double quotes."
                raise TableError(f"{message} {fix}", row.line)
            if len(cells) == width:
                yield row
            else:
                yield Row(row.line, cells[:width] + [ABSENT] * (width - len(cells)))

    def _choose_delimiter(self, wanted: Collection[str], encoding: str) -> Dialect:
        with open_text(self._file, encoding) as text:
            declaration = DELIMITER_DECLARATION.fullmatch(text.readline(16))
        if declaration:
            return Dialect(delimiter=declaration[1], encoding=encoding, declared=True)
        candidates = [Dialect(delimiter=delimiter, encoding=encoding) for delimiter in DELIMITERS]
        return max(candidates, key=lambda dialect: self._fit(dialect, wanted))

    def _header_line(self, wanted: Collection[str]) -> int:
        """Raises TableError if two lines could be the header."""
        sample = self._sample(self.dialect)
        if not sample:
            return 1
        header = find_header(sample, wanted, self.unit)
        if len(header.cells) == 1:  # It may be a title, above a table with any delimiter.
            for delimiter in DELIMITERS:
                find_header(self._sample(replace(self.dialect, delimiter=delimiter)) or sample, wanted, self.unit)
        self.notice = notice_of_rows_above(header, sample, self.unit)
        return header.line

    def _sample(self, dialect: Dialect) -> list[Row]:
        """Returns the first rows. A malformed one ends them, and has a single empty cell."""
        sample: list[Row] = []
        try:
            for row in islice(self._records(dialect), SAMPLE_ROWS):
                sample.append(row)
        except TableError as error:
            sample.append(Row(error.line or 1, [""], problem=str(error)))
        return sample

    def _fit(self, dialect: Dialect, wanted: Collection[str]) -> _Fit:
        sample = self._sample(dialect)
        if not sample:
            return _Fit()
        header, *rows = sample[likeliest_header(sample, wanted) :]
        found = names_found(header, wanted)
        return _Fit(
            wanted_columns_found=found,
            header_comes_first=found > 0 and header is sample[0],
            has_several_columns=len(header.cells) > 1,
            rows_match_header=all(len(row.cells) == len(header.cells) and not row.problem for row in rows),
            columns=len(header.cells),
        )

    def _choose_quoting(self, quoted: Dialect) -> Dialect:
        """Quotes are text if only that gives all rows one width, or if a cell has one and is not quoted.

        Raises TableError if it cannot be told.
        """
        unquoted = replace(quoted, quoted=False)
        if not self._has_one_width(unquoted):
            return quoted
        if not self._has_one_width(quoted):
            return unquoted
        # The file is read once, since two readers would share its position.
        starts = [row.line for row in self._records(quoted)]
        last_common_line = None
        has_bare_quote = False
        for line, row in zip_longest(starts, self._records(unquoted)):
            if row is None or row.line != line:
                message = "A quote here either starts a cell of several lines or is text, and the rows differ by that."
                raise TableError(f"{message} Save the table with commas, or as JSON Lines.", last_common_line)
            last_common_line = line
            has_bare_quote |= any('"' in cell and not cell.startswith('"') for cell in row.cells)
        return unquoted if has_bare_quote else quoted

    def _has_one_width(self, dialect: Dialect) -> bool:
        try:
            widths = {len(row.cells) for row in self._records(dialect)}
        except TableError:
            return False
        return len(widths) == 1

    def _records(self, dialect: Dialect) -> Iterator[Row]:
        """Yields the header and the rows, with as many cells as each has."""
        skipped_lines = max(self._first_line - 1, int(dialect.declared))
        source_lines: list[str] = []
        with open_text(self._file, dialect.encoding) as text:
            reader = csv.reader(
                _noted(islice(text, skipped_lines, None), source_lines),
                delimiter=dialect.delimiter,
                quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
                strict=True,
            )
            line = skipped_lines + 1
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        yield Row(line, cells, source="".join(source_lines).rstrip("\r\n"))
                    source_lines.clear()
                    line = skipped_lines + reader.line_num + 1
            except csv.Error as error:
                fix = 'Close each quoted cell, and write a " inside it as "".'
                raise TableError(f"The row is not valid CSV: {error}. {fix}", line) from None


def _noted(lines: Iterable[str], notes: list[str]) -> Iterator[str]:
    for line in lines:
        notes.append(line)
        yield line
