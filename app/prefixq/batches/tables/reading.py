"""Reads a CSV file as spreadsheets write it, or JSON Lines with an object for each row."""

import codecs
import csv
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import IO, Any, NamedTuple

from prefixq.batches.errors import TableError
from prefixq.protocol import file_text
from prefixq.protocol.batch_file import Problem, read_objects
from prefixq.protocol.file_text import UTF_8, UTF_8_WITH_BOM, open_text
from prefixq.protocol.json_text import MAX_REQUEST_BYTES

DELIMITERS = ",;\t|"
DELIMITER_DECLARATION = re.compile(r"sep=(.)\r?\n")
START_OF_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*\{)')
SAMPLE_ROWS = 50


@dataclass(frozen=True, kw_only=True)
class Row:
    line: int
    """The line of the file on which it starts."""
    values: dict[str, Any]
    """By column."""
    cells: list[str] | None = None
    """A CSV row's cells, one for each column. `values` lacks some of them if two columns share a name."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    delimiter: str = ","
    encoding: str = UTF_8
    declared: bool = False
    """Whether the file starts with a `sep=` line, which is how Excel names the delimiter."""
    quoted: bool = True
    """If not, a quote is only text: many programs write tab-separated cells as they are."""


class _Record(NamedTuple):
    line: int
    cells: list[str]


class _Fit(NamedTuple):
    """How well a delimiter fits a file. Of two fits, the greater is the better."""

    wanted_columns_found: int
    has_several_columns: bool
    rows_match_header: bool
    columns: int


class JsonTable:
    """Its columns are all the keys of all its rows, in the order in which they first appear."""

    dialect = Dialect()

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.columns = list(dict.fromkeys(column for row in self.rows() for column in row.values))

    def rows(self) -> Iterator[Row]:
        """Reads the file from its start. Raises TableError at a line that is no JSON object."""
        for entry in read_objects(self._file):
            if isinstance(entry, Problem):
                raise TableError(entry.message, entry.line)
            yield Row(line=entry.number, values=entry.fields)


class CsvTable:
    """Its columns are the cells of its first row that has any text."""

    def __init__(self, file: IO[bytes], wanted_columns: Collection[str], encoding: str) -> None:
        csv.field_size_limit(MAX_REQUEST_BYTES)
        self._file = file
        self.dialect = self._choose_dialect(wanted_columns, encoding)
        header = next(self._records(self.dialect), None)
        self.columns = [name.strip() for name in header.cells] if header else []

    def rows(self) -> Iterator[Row]:
        """Reads the file from its start. Raises TableError at a row that is malformed or has too many cells."""
        width = len(self.columns)
        for line, cells in islice(self._records(self.dialect), 1, None):
            if any(cells[width:]):
                message = f"The row has {len(cells)} cells, and the header has {width}."
                raise TableError(f"{message} Put text that holds {self.dialect.delimiter!r} in double quotes.", line)
            padded = cells + [""] * width
            yield Row(line=line, values=dict(zip(self.columns, cells, strict=False)), cells=padded[:width])

    def _choose_dialect(self, wanted_columns: Collection[str], encoding: str) -> Dialect:
        with open_text(self._file, encoding) as text:
            declaration = DELIMITER_DECLARATION.fullmatch(text.readline(16))
        if declaration:
            return Dialect(delimiter=declaration[1], encoding=encoding, declared=True)
        candidates = [Dialect(delimiter=delimiter, encoding=encoding) for delimiter in DELIMITERS]
        best = max(candidates, key=lambda dialect: self._fit(dialect, wanted_columns))
        return self._choose_quoting(best) if best.delimiter == "\t" else best

    def _fit(self, dialect: Dialect, wanted_columns: Collection[str]) -> _Fit:
        sample: list[list[str]] = []
        try:
            for record in islice(self._records(dialect), SAMPLE_ROWS):
                sample.append(record.cells)
        except TableError:
            sample.append([])  # A malformed row matches no header.
        header = [name.strip() for name in sample[0]] if sample else []
        return _Fit(
            wanted_columns_found=len(set(wanted_columns) & set(header)),
            has_several_columns=len(header) > 1,
            rows_match_header=all(len(cells) == len(header) for cells in sample),
            columns=len(header),
        )

    def _choose_quoting(self, quoted: Dialect) -> Dialect:
        """Quotes are text only if nothing else gives all rows one width. Raises TableError if it cannot be told."""
        unquoted = replace(quoted, quoted=False)
        if not self._has_one_width(unquoted):
            return quoted
        if not self._has_one_width(quoted):
            return unquoted
        last_common_line = None
        for one, other in zip_longest(self._records(quoted), self._records(unquoted)):
            if one is None or other is None or one.line != other.line:
                message = "A quote here either starts a cell of several lines or is text, and the rows differ by that."
                raise TableError(f"{message} Save the table with commas, or as JSON Lines.", last_common_line)
            last_common_line = one.line
        return quoted

    def _has_one_width(self, dialect: Dialect) -> bool:
        try:
            widths = {len(record.cells) for record in self._records(dialect)}
        except TableError:
            return False
        return len(widths) == 1

    def _records(self, dialect: Dialect) -> Iterator[_Record]:
        """Yields the header and the rows, except those without any text."""
        skipped_lines = 1 if dialect.declared else 0
        with open_text(self._file, dialect.encoding) as text:
            reader = csv.reader(
                islice(text, skipped_lines, None),
                delimiter=dialect.delimiter,
                quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
                strict=True,
            )
            line = skipped_lines + 1
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        yield _Record(line, cells)
                    line = skipped_lines + reader.line_num + 1
            except csv.Error as error:
                fix = 'Close each quoted cell, and write a " inside it as "".'
                raise TableError(f"The row is not valid CSV: {error}. {fix}", line) from None


Table = JsonTable | CsvTable


def read_table(file: IO[bytes], wanted_columns: Collection[str], encoding: str | None = None) -> Table:
    """Returns the table in a seekable file, which must stay open while the table is used. Raises TableError.

    `wanted_columns` help to tell a CSV file's delimiter. `encoding` is for a CSV file without a byte order mark.
    """
    given = _codec_name(encoding) if encoding else None
    told_to_expect_wide_text = given is not None and given.startswith(("utf-16", "utf-32"))
    try:
        unsupported = file_text.unsupported_format(file)
        if unsupported and not told_to_expect_wide_text:
            raise TableError(f"The file is {unsupported}.")
        if _starts_as_json(file):
            return JsonTable(file)
        return CsvTable(file, wanted_columns, _csv_encoding(file, given))
    except file_text.BROKEN_GZIP:
        raise TableError("The file starts as gzip but is damaged or cut off. Compress it again.") from None


def cell_text(value: Any) -> str:
    """Returns a string as it is, null as no text, and any other value as JSON."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return json.dumps(value, ensure_ascii=False)


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # Unlike a lookup, this refuses codecs that are not for text, such as "hex".
    except (LookupError, ValueError):
        raise TableError(f"--encoding {encoding!r} is unknown. Give a name such as cp1251 or shift_jis.") from None
    return codecs.lookup(encoding).name


def _starts_as_json(file: IO[bytes]) -> bool:
    with open_text(file, file_text.marked_encoding(file) or UTF_8, errors="replace") as text:
        return START_OF_JSON.match(text.read(256)) is not None


def _csv_encoding(file: IO[bytes], given: str | None) -> str:
    """Returns an encoding in which the whole file is valid. A byte order mark counts for more than `given`."""
    # The mark of UTF-32 starts with that of UTF-16.
    stated = given if given == "utf-32" else file_text.marked_encoding(file) or given
    encoding = stated or file_text.detect_encoding(file)
    # UTF-8 with one damaged byte is mostly valid Windows-1252, in which all its other text would be garbled.
    has_utf8 = stated in (None, UTF_8, UTF_8_WITH_BOM) and file_text.holds_utf8_text(file)
    garbles = has_utf8 and encoding == file_text.WESTERN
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
